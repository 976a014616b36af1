package wire

import "github.com/rankmesh/rankmesh/internal/rawsock"

// A scatter reads the rest of a payload from the socket straight to where it
// belongs. It guesses that the stream's frames come full and back to back, as
// gRPC sends them, and checks each header afterwards.
type scatter struct {
	try    attempt // intake.readScattered, or nil if the socket is not to be had
	pieces [][]byte
	vector rawsock.Vector
}

// canScatter reports whether the next bytes are probably a landing's, or the
// header of a frame of it.
func (r *intake) canScatter() bool {
	f := &r.frame
	return r.scatter.try != nil && r.inlet != nil && r.inlet.landing != nil &&
		f.have == 0 && (f.left == 0 || f.data && r.padding == 0)
}

func (r *intake) readScattered(fd uintptr) (n, asked int, err error) {
	in, s := r.inlet, &r.scatter
	in.writing.Lock()
	defer in.writing.Unlock()
	asked = r.guess(in.room(in.left))
	if n, err = s.vector.Read(fd, s.pieces); err == nil {
		r.check(n)
		r.landed = in.left == 0
	}
	clear(in.rooms)
	s.pieces = reset(s.pieces)
	return n, asked, err
}

// guess lays out the coming bytes, and returns their number. Frame headers and
// whatever follows the payload go to the buffer, one after the other.
func (r *intake) guess(rooms [][]byte) int {
	s := &r.scatter
	inFrame, left, buffered := r.frame.left, r.inlet.left, 0
	for _, room := range rooms {
		for len(room) > 0 {
			if inFrame == 0 {
				s.pieces = append(s.pieces, r.buffer[buffered:buffered+frameHeader])
				inFrame, buffered = min(left, frameSize), buffered+frameHeader
			}
			n := min(inFrame, len(room))
			s.pieces = append(s.pieces, room[:n])
			room, inFrame, left = room[n:], inFrame-n, left-n
		}
	}
	s.pieces = append(s.pieces, r.buffer[buffered:buffered+readAheadLarge])
	return r.inlet.left + buffered + readAheadLarge
}

// check accepts the n bytes that were read as far as the guess was right, and
// gathers up the rest to be read in the ordinary way.
func (r *intake) check(n int) {
	in, inFrame, buffered := r.inlet, r.frame.left, 0
	for i, p := range r.scatter.pieces {
		if p = p[:min(len(p), n)]; len(p) == 0 {
			break
		}
		switch {
		case in.left == 0:
			buffered += len(p)
		case inFrame > 0:
			in.arrived(p)
			inFrame, r.stored = inFrame-len(p), r.stored+len(p)
		case len(p) == frameHeader && [frameHeader]byte(p) == dataHeader(r.inletStream, min(in.left, frameSize)):
			inFrame, buffered = min(in.left, frameSize), buffered+frameHeader
		default:
			r.spill(r.buffer[:buffered], r.scatter.pieces[i:], n)
			return
		}
		n -= len(p)
	}
	r.unread = r.buffer[:buffered]
}

// spill makes headers and then n bytes of the pieces the unread bytes.
func (r *intake) spill(headers []byte, pieces [][]byte, n int) {
	r.spilt = pool{}.Get(len(headers) + n)
	r.unread = *r.spilt
	at := copy(r.unread, headers)
	for _, p := range pieces {
		at += copy(r.unread[at:], p)
	}
}
