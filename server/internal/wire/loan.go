package wire

import (
	"bytes"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/mem"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

// A Receipts counts one stream's loans as they come back, which they do in
// order.
type Receipts struct {
	Count atomic.Uint64
	Wake  chan<- struct{} // gets a value, if it has room, after each
	Muted *atomic.Bool    // if set, Wake gets none
}

func (r *Receipts) add() {
	r.Count.Add(1)
	if r.Muted == nil || !r.Muted.Load() {
		Signal(r.Wake)
	}
}

// A Loan is an outgoing chunk whose payload still belongs to the caller. gRPC
// frames it and hands slices of it to [Conn], which alone reads them.
type Loan struct {
	head     []byte
	size     int
	receipts *Receipts
	inlet    *Inlet // only in a greeting

	buffers []mem.SliceBuffer
	message mem.BufferSlice // what gRPC sees

	unread [][]byte // what Conn reads; it may be swapped for a copy
	next   int      // the first piece of unread that is not used up
	stream uint32   // the HTTP/2 stream, once Conn has met the head

	users atomic.Int32
}

var loans = sync.Pool{New: func() any { return new(Loan) }}

// NewLoan encodes a chunk. Pass it to [Conn.Expect], then to a stream's
// SendMsg, then call Release.
func NewLoan(h *chunk.Header, pieces [][]byte, receipts *Receipts) *Loan {
	l := loans.Get().(*Loan)
	size := 0
	for _, p := range pieces {
		size += len(p)
	}
	l.head = h.Append(l.head[:0], size)
	l.size = chunk.Prefix + len(l.head) + size
	if size < copyBelow { // gRPC then makes one Write fewer
		for _, p := range pieces {
			l.head = append(l.head, p...)
		}
		pieces = nil
	}
	l.unread = append(append(l.unread, l.head), pieces...)
	for _, p := range l.unread {
		l.buffers = append(l.buffers, p)
	}
	for i := range l.buffers {
		l.message = append(l.message, &l.buffers[i]) // a pointer, so that nothing is allocated
	}
	l.receipts = receipts
	l.users.Store(2) // the sender and the Conn
	return l
}

// Size returns how much of its stream the chunk takes.
func (l *Loan) Size() int { return l.size }

// Release says that SendMsg has returned.
func (l *Loan) Release() {
	if l.users.Add(-1) != 0 {
		return
	}
	clear(l.buffers)
	clear(l.unread)
	l.buffers, l.message, l.unread = l.buffers[:0], l.message[:0], l.unread[:0]
	l.next, l.receipts, l.inlet = 0, nil, nil
	loans.Put(l)
}

// take returns the next bytes of the chunk, n at most.
func (l *Loan) take(n int) []byte {
	p := l.unread[l.next]
	if n < len(p) {
		l.unread[l.next] = p[n:]
		return p[:n]
	}
	l.next++
	return p
}

func (l *Loan) usedUp() bool { return l.next == len(l.unread) }

func cloneAll(pieces [][]byte) {
	for i, p := range pieces {
		pieces[i] = bytes.Clone(p)
	}
}
