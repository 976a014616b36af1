package wire

import (
	"io"
	"runtime"
	"sync"
)

const (
	readBuffer = 256 << 10
	// A read that may run into a large payload takes only so much, since that
	// part has to be copied. Up to readAhead that is cheaper than a second read.
	// After one large payload another is likely, and a header is enough.
	readAhead      = 80 << 10
	readAheadLarge = 2 << 10
)

// An intake is the reading half of a [Conn], and stands in for gRPC's read
// buffer. gRPC reads every frame from it. But where the bytes are a payload that
// an [Inlet] has stored, Read only counts them, and leaves its argument as it
// was.
type intake struct {
	source  io.Reader // the socket, or TLS over it
	socket  *socket
	scatter scatter

	mu     sync.Mutex
	inlets map[uint32]*Inlet

	// Only gRPC's reader, or a poller in its place, touches these.
	frame       frameState
	padding     int    // bytes at the end of the frame, or -1 if its first will tell
	inlet       *Inlet // of the latest DATA frame, if it has one
	inletStream uint32
	stored      int  // bytes of the coming DATA frames that are stored already
	large       bool // the latest payload was longer than readAhead
	landed      bool // a large payload has been completed since the last fill
	buffer      []byte
	unread      []byte  // in buffer or spilt
	spilt       *[]byte // pooled
	err         error   // follows unread
}

// bind gives a stream's frames to an inlet. It must be between two messages.
func (r *intake) bind(stream uint32, in *Inlet) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inlets == nil {
		r.inlets = map[uint32]*Inlet{}
	}
	if !in.forgotten {
		r.inlets[stream], in.stream = in, stream
	}
}

func (r *intake) unbind(in *Inlet) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.inlets, in.stream)
	in.forgotten = true
}

func (r *intake) Read(p []byte) (int, error) {
	f := &r.frame
	for len(p) > 0 {
		switch {
		case r.stored > 0 && f.left > 0:
			n := min(len(p), f.left, r.stored)
			f.left, r.stored = f.left-n, r.stored-n
			return n, nil
		case len(r.unread) > 0:
			n, aside := r.follow(r.unread[:min(len(p), len(r.unread))])
			if !aside {
				copy(p, r.unread[:n])
			}
			r.unread = r.unread[n:]
			return n, nil
		case r.err != nil:
			return 0, r.err
		}
		r.fill()
	}
	return 0, nil
}

// follow steps over some of b, and returns how much, and whether an inlet has
// stored that.
func (r *intake) follow(b []byte) (n int, aside bool) {
	f := &r.frame
	if f.left == 0 {
		if n = f.takeHeader(b); f.have == 0 {
			r.beginFrame()
		}
		return n, false
	}
	switch {
	case r.padding < 0:
		n, r.padding = 1, int(b[0])
	case !f.data || r.inlet == nil || f.left <= r.padding:
		n = min(len(b), f.left)
	default:
		inHeader := r.inlet.left == 0
		n, aside = r.inlet.take(b[:min(len(b), f.left-r.padding)])
		if inHeader {
			r.large = r.inlet.left > readAhead
		} else if aside && r.inlet.left == 0 {
			r.landed = r.large
		}
	}
	f.left -= n
	return n, aside
}

func (r *intake) beginFrame() {
	f := &r.frame
	if r.padding = 0; f.padded() {
		r.padding = -1
	}
	if f.data && (r.inlet == nil || r.inletStream != f.stream) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.inlet, r.inletStream = r.inlets[f.stream], f.stream
	}
}

// fill waits for more bytes, once all that came before has been read.
func (r *intake) fill() {
	if r.spilt != nil {
		pool{}.Put(r.spilt)
		r.spilt = nil
	}
	if r.buffer == nil {
		r.buffer = make([]byte, readBuffer)
	}
	if r.landed {
		// Let that payload be used first: it is in cache, and may lead to the send
		// that the peer is waiting for.
		runtime.Gosched()
	}
	r.landed = false
	if r.canScatter() {
		_, r.err = r.socket.receive(r.scatter.try)
		return
	}
	var n int
	n, r.err = r.source.Read(r.buffer[:r.readSize()])
	r.unread = r.buffer[:n]
}

func (r *intake) readSize() int {
	switch {
	case r.inlet == nil || r.inlet.left > 0:
		return readBuffer
	case r.large && r.scatter.try != nil:
		return readAheadLarge
	default:
		return readAhead
	}
}
