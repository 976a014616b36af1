// Package shm is the transport within a node: two rings in shared memory, one for
// each direction, and a Unix socket on which a side that sleeps is woken.
//
// A ring is a queue of records, each a chunk or a part of one. The writer publishes
// how many bytes it has ever written, and the reader how many it has released, so a
// peer that dies in the middle of a record has sent nothing. The reader's caller
// reduces or copies straight out of the ring.
//
// The peer can write any byte at any time. So each side keeps its own counts to
// itself, copies what it checks, and takes a payload only as bytes.
package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/rankmesh/rankmesh/internal/rawsock"
	"github.com/rankmesh/rankmesh/internal/sharedmem"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

const (
	// MinRing and MaxRing bound a ring's length, which is a power of two.
	MinRing = 64 << 10
	MaxRing = 1 << 20
	// recordsPerRing is how many of the longest records fit, so that the reader can
	// start on a chunk while the rest is being written.
	recordsPerRing = 8

	line = 64
	// A short record's time goes into moving its cache lines between cores, so up to
	// this many bytes are asked for at once, ahead of their use.
	prefetched = 16 * line
	// Each shared word has two cache lines to itself, since they are fetched in pairs.
	wordStride = 2 * line
	// wordsBytes is the room for the words of both rings, before the rings.
	wordsBytes = 4096

	// A record is this header, the call, and from the next cache line on the payload.
	atPayloadLen = 0
	atCallLen    = 4
	atSeq        = 8
	atHistory    = 16
	atTotal      = 24
	recordHeader = 32

	// No record begins closer to the ring's end, so any header fits with some payload.
	minTail = 2 * chunk.MaxHeader
	// endMark is added to the count of written bytes after the last record.
	endMark = 1
)

// RegionBytes returns how much memory a path with rings of that length maps.
func RegionBytes(ringBytes int) int { return wordsBytes + 2*ringBytes }

// A ring is one direction, as one side sees it.
type ring struct {
	data                       []byte
	written, released          *atomic.Uint64
	readerSleeps, writerSleeps *atomic.Uint64

	at   uint64 // what this side has written, or released
	peer uint64 // the other side's count when it was last checked
}

func newRing(region []byte, index, length int) ring {
	word := func(i int) *atomic.Uint64 { return sharedmem.Word(region, (4*index+i)*wordStride) }
	start := wordsBytes + index*length
	return ring{data: region[start : start+length], written: word(0), released: word(1), readerSleeps: word(2), writerSleeps: word(3)}
}

// rest returns the ring from this side's count to its end.
func (r *ring) rest() []byte { return r.data[r.at&uint64(len(r.data)-1):] }

// span returns how much of the ring a record takes, with any end that it leaves too short.
func (r *ring) span(callLen, payloadLen int) int {
	n, rest := payloadAt(callLen)+toLine(payloadLen), len(r.rest())
	if n <= rest && rest-n < minTail {
		return rest
	}
	return n
}

func toLine(n int) int          { return (n + line - 1) &^ (line - 1) }
func payloadAt(callLen int) int { return toLine(recordHeader + callLen) }

// A Conn is a [transport.Conn] in shared memory.
type Conn struct {
	region   *sharedmem.Region
	doorbell *rawsock.Socket
	out, in  ring

	needed int   // the room that Write last lacked
	hungUp error // why the doorbell failed
	lent   transport.Incoming
	pieces [1][]byte
	call   []byte
	rings  [1][]byte
}

// newConn owns the region and the doorbell. One side is the first.
func newConn(region *sharedmem.Region, ringBytes int, doorbell *rawsock.Socket, first bool) *Conn {
	c := &Conn{region: region, doorbell: doorbell, rings: [1][]byte{make([]byte, line)}}
	c.out, c.in = newRing(region.Bytes(), 0, ringBytes), newRing(region.Bytes(), 1, ringBytes)
	if !first {
		c.out, c.in = c.in, c.out
	}
	return c
}

// raceOrder gives the race detector the order between ranks of one process, which
// it cannot see in two mappings of the same memory.
var raceOrder atomic.Uint64

func synchronize() {
	if rawsock.RaceDetector {
		raceOrder.Add(1)
	}
}

var oneRing = [][]byte{{0}}

// publish stores a count, and wakes the peer if it sleeps waiting for that. The peer
// sets its flag and then reads the count again, so one of the two sees the other.
func (c *Conn) publish(count *atomic.Uint64, value uint64, sleeps *atomic.Uint64) {
	synchronize()
	count.Store(value)
	if sleeps.Load() != 0 && sleeps.Swap(0) != 0 {
		_, _ = c.doorbell.Write(oneRing) // a full socket has rings in it, and Arm notices a broken one
	}
}

// hasRoom reports whether n more bytes can be written.
func (c *Conn) hasRoom(n int) (bool, error) {
	r := &c.out
	if r.at+uint64(n)-r.peer <= uint64(len(r.data)) {
		return true, nil
	}
	released := r.released.Load()
	if released < r.peer || released > r.at {
		return false, errors.New("bad shared memory: the peer has released what was never written")
	}
	r.peer = released
	return r.at+uint64(n)-r.peer <= uint64(len(r.data)), nil
}

// Write implements transport.Conn. It cuts a long chunk into several.
func (c *Conn) Write(out *transport.Outgoing) (bool, error) {
	r, at := &c.out, payloadAt(len(out.Call))
	for {
		record := r.rest()
		n := min(out.Left, len(r.data)/recordsPerRing, len(record)-at)
		c.needed = r.span(len(out.Call), n)
		if ok, err := c.hasRoom(c.needed); !ok {
			return false, err
		}
		binary.LittleEndian.PutUint32(record[atPayloadLen:], uint32(n))
		binary.LittleEndian.PutUint32(record[atCallLen:], uint32(len(out.Call)))
		binary.LittleEndian.PutUint64(record[atSeq:], out.Seq)
		binary.LittleEndian.PutUint64(record[atHistory:], out.History)
		binary.LittleEndian.PutUint64(record[atTotal:], out.Total)
		copy(record[recordHeader:], out.Call)
		out.CopyTo(record[at : at+n])
		r.at += uint64(c.needed)
		if c.publish(r.written, r.at, r.readerSleeps); out.Left == 0 {
			if next := r.rest(); c.needed <= min(prefetched, len(next)) {
				sharedmem.PrefetchForWrite(next[:c.needed]) // the next record is probably like this one
			}
			return true, nil
		}
	}
}

// CloseWrite implements transport.Conn.
func (c *Conn) CloseWrite() { c.publish(c.out.written, c.out.at+endMark, c.out.readerSleeps) }

// Read implements transport.Conn.
func (c *Conn) Read(transport.Placer) (*transport.Incoming, error) {
	r := &c.in
	if r.peer-r.at < line {
		r.peer = r.written.Load()
		synchronize()
		switch {
		case r.peer == r.at:
			return nil, c.hungUp
		case r.peer == r.at+endMark:
			return nil, io.EOF
		case r.peer-r.at > uint64(len(r.data))+endMark:
			return nil, errors.New("bad shared memory: the peer has written more than the ring holds")
		}
	}
	record := r.rest()
	sharedmem.Prefetch(record[:min(uint64(len(record)), r.peer-r.at, prefetched)])
	n, callLen := binary.LittleEndian.Uint32(record[atPayloadLen:]), binary.LittleEndian.Uint32(record[atCallLen:])
	size := r.span(int(min(callLen, chunk.MaxHeader)), int(min(n, MaxRing)))
	if callLen > chunk.MaxHeader || size > len(record) || uint64(size) > r.peer-r.at {
		return nil, fmt.Errorf("bad shared memory: a record of %d and %d bytes does not fit what was written", callLen, n)
	}
	c.call = append(c.call[:0], record[recordHeader:recordHeader+callLen]...)
	c.pieces[0] = record[payloadAt(int(callLen)):][:n]
	in := &c.lent
	in.Seq, in.History = binary.LittleEndian.Uint64(record[atSeq:]), binary.LittleEndian.Uint64(record[atHistory:])
	in.Total, in.Call = binary.LittleEndian.Uint64(record[atTotal:]), c.call
	in.Pieces, in.Len, in.Size, in.Lent = c.pieces[:], int(n), size, true
	return in, nil
}

// Release implements transport.Conn.
func (c *Conn) Release(size int) {
	c.in.at += uint64(size)
	c.publish(c.in.released, c.in.at, c.in.writerSleeps)
}

// Arm implements transport.Conn.
func (c *Conn) Arm(read, write bool, wake *func()) error {
	if c.hungUp == nil {
		if _, err := c.doorbell.Read(c.rings[:]); err != nil { // any rings that are left wake us again
			c.hungUp = errors.New("the peer has let go of its shared memory")
		}
	}
	ready := false
	if read {
		c.in.readerSleeps.Store(1)
		ready = c.in.written.Load() != c.in.at || c.hungUp != nil
	}
	if write {
		c.out.writerSleeps.Store(1)
		ok, err := c.hasRoom(c.needed)
		ready = ready || ok || err != nil
	}
	if ready {
		(*wake)()
		return nil
	}
	return c.doorbell.Arm(c.hungUp == nil && (read || write), false, wake)
}

// Polling implements transport.Conn.
func (*Conn) Polling() transport.Polling { return transport.PollMemory }

// Close implements transport.Conn.
func (c *Conn) Close() {
	c.doorbell.Close()
	_ = c.region.Close() // unmapping a whole mapping cannot fail
}
