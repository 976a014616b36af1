package chunk

import "context"

// A Port is one channel's ordered way to and from one peer. One goroutine at a
// time uses it.
type Port interface {
	// Send queues a chunk without blocking. It copies the header and the list
	// of pieces, and reads the pieces until Sent reports the ticket.
	Send(h *Header, pieces [][]byte) (ticket uint64)
	// Sent reports whether that chunk, and so all before it, have left.
	Sent(ticket uint64) bool
	// AwaitSent blocks until Sent holds.
	AwaitSent(ctx context.Context, ticket uint64) error

	// Expect announces the next n bytes of payload that have not been announced
	// or popped. If into is not nil it has that length, and the port may write
	// it until those bytes are popped; their pieces may then be into itself.
	Expect(n int, into []byte)
	// Peek returns the next chunk, or nil if it has not come. It is valid
	// until Pop.
	Peek() *Chunk
	Pop()
	// AwaitChunk blocks until a chunk may have come, on any of the channel's
	// ports.
	AwaitChunk(ctx context.Context) error
	// Poll is AwaitChunk for some microseconds, and never sleeps. It reports
	// whether a chunk may have come.
	Poll() bool
}
