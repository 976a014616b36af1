package wire

import (
	"encoding/binary"
	"math"
	"slices"
	"sync"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

// An Inlet is the receiving end of one stream of chunks. It takes each large
// payload out of the frames before gRPC copies them, and puts it where the
// caller wants it, or else in one pooled buffer. The codec joins it to its
// header again.
//
// Places are reserved by position among all the stream's payload bytes. A chunk
// of another call may therefore land in one, but that fails the call, and leaves
// its receive buffer undefined in any case.
type Inlet struct {
	// writing is held while reserved memory may be written, and never while
	// waiting for the network. It comes before mu.
	writing sync.Mutex

	mu      sync.Mutex
	berths  []berth    // in order
	landed  []*landing // whole, and not yet decoded
	decoded uint64     // payload bytes

	// Guarded by the intake's mu.
	stream    uint32
	forgotten bool

	// Only the connection's reader, or a poller in its place, touches these.
	front    []byte   // what has come of a message's prefix and header
	position uint64   // payload bytes so far
	left     int      // of the current payload
	landing  *landing // nil if gRPC carries the current payload
	rooms    [][]byte
}

// A berth is the place for the payload bytes from a position on.
type berth struct {
	position uint64
	memory   []byte
}

func (b *berth) end() uint64 { return b.position + uint64(len(b.memory)) }

// A landing is a payload that went past gRPC's buffers.
type landing struct {
	position uint64
	size     int
	pieces   [][]byte
	spare    *[]byte // holds the parts that had no berth
}

var landings = sync.Pool{New: func() any { return new(landing) }}

func (l *landing) free() {
	if l.spare != nil {
		pool{}.Put(l.spare)
	}
	*l = landing{pieces: reset(l.pieces)}
	landings.Put(l)
}

// Reserve offers memory for the payload bytes from a position on, which must be
// past all earlier offers. It may be written, with anything, until the chunks
// that hold those bytes have been received or until Recall.
func (in *Inlet) Reserve(position uint64, memory []byte) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.berths = append(in.berths, berth{position, memory})
}

// Release forgets the memory reserved before a position, whose chunks have been
// received.
func (in *Inlet) Release(position uint64) {
	in.mu.Lock()
	defer in.mu.Unlock()
	n := 0
	for n < len(in.berths) && in.berths[n].end() <= position {
		n++
	}
	in.berths = slices.Delete(in.berths, 0, n)
}

// Recall ends all writing of reserved memory. The payloads of the chunks that
// are still to be received must not be read.
func (in *Inlet) Recall() {
	in.writing.Lock()
	defer in.writing.Unlock()
	in.Release(math.MaxUint64)
}

// take follows the stream through some of b, and returns how much. If aside is
// set it has stored those bytes, and gRPC need not.
func (in *Inlet) take(b []byte) (n int, aside bool) {
	if in.left == 0 {
		return in.takeHeader(b), false
	}
	b = b[:min(len(b), in.left)]
	if in.landing == nil {
		in.position, in.left = in.position+uint64(len(b)), in.left-len(b)
		return len(b), false
	}
	in.writing.Lock()
	defer in.writing.Unlock()
	for _, room := range in.room(len(b)) {
		n += copy(room, b[n:])
		in.arrived(room)
	}
	clear(in.rooms)
	return n, true
}

func (in *Inlet) takeHeader(b []byte) int {
	had := len(in.front)
	in.front = append(in.front, b[:min(len(b), chunk.Prefix+chunk.MaxHeader-had)]...)
	if len(in.front) < chunk.Prefix {
		return len(in.front) - had
	}
	size := int(min(binary.BigEndian.Uint32(in.front[1:]), math.MaxInt32))
	head := in.front[chunk.Prefix:]
	head = head[:min(len(head), size)]
	length, ok := chunk.HeaderLen(head, size)
	switch {
	case !ok && len(head) < min(size, chunk.MaxHeader):
		return len(in.front) - had
	case !ok:
		length = len(head) // the codec will refuse it
	case size-length >= chunk.MinPlaced && size-length <= chunk.MaxPayload && in.keepingUp():
		in.landing = landings.Get().(*landing)
		in.landing.position, in.landing.size = in.position, size-length
	}
	in.front, in.left = in.front[:0], size-length
	return chunk.Prefix + length - had
}

// keepingUp reports whether a payload that begins now will soon be used. One that
// waits in gRPC's window is left to gRPC, whose buffers it holds in any case.
func (in *Inlet) keepingUp() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.position-in.decoded <= chunk.MaxPayload || len(in.berths) > 0 && in.berths[len(in.berths)-1].end() > in.position
}

// room returns where the next n bytes of the landing go. writing is held.
func (in *Inlet) room(n int) [][]byte {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.rooms = in.rooms[:0]
	at, end := in.position, in.position+uint64(n)
	for i := range in.berths {
		b := &in.berths[i]
		if b.position >= end {
			break
		}
		if b.end() <= at {
			continue
		}
		from, to := max(at, b.position), min(end, b.end())
		in.spareRoom(at, from)
		in.rooms, at = append(in.rooms, b.memory[from-b.position:to-b.position]), to
	}
	in.spareRoom(at, end)
	return in.rooms
}

func (in *Inlet) spareRoom(from, to uint64) {
	if from == to {
		return
	}
	l := in.landing
	if l.spare == nil {
		l.spare = pool{}.Get(l.size)
	}
	in.rooms = append(in.rooms, (*l.spare)[from-l.position:to-l.position])
}

// arrived notes that p, the next of the rooms or its front, has been filled.
func (in *Inlet) arrived(p []byte) {
	l := in.landing
	if last := len(l.pieces) - 1; last >= 0 && adjoins(l.pieces[last], p) {
		l.pieces[last] = l.pieces[last][:len(l.pieces[last])+len(p)]
	} else {
		l.pieces = append(l.pieces, p)
	}
	in.position += uint64(len(p))
	if in.left -= len(p); in.left == 0 {
		in.landing = nil
		in.mu.Lock()
		defer in.mu.Unlock()
		in.landed = append(in.landed, l)
	}
}

func adjoins(a, b []byte) bool { return cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0] }

// claim returns the stream's next payload, of that size, or nil if gRPC has
// carried it.
func (in *Inlet) claim(size int) *landing {
	in.mu.Lock()
	defer in.mu.Unlock()
	position := in.decoded
	in.decoded += uint64(size)
	if size < chunk.MinPlaced || len(in.landed) == 0 || in.landed[0].position > position {
		return nil
	}
	l := in.landed[0]
	in.landed = slices.Delete(in.landed, 0, 1)
	return l
}
