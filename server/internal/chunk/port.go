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
}

// A Cutter sends messages as chunks. It keeps its lists between messages.
type Cutter struct {
	Size   int // the most payload in one chunk
	pieces [][]byte
}

// Send sends the blocks as one message, in one chunk at least, and returns the
// last chunk's ticket. It sets h.Total.
func (c *Cutter) Send(p Port, h *Header, blocks [][]byte) (ticket uint64) {
	total := 0
	for _, b := range blocks {
		total += len(b)
	}
	h.Total = uint64(total)
	// Even chunks, so that a message just over the size has no tiny tail.
	count := max(1, (total+c.Size-1)/c.Size)
	each := min(c.Size, ((total+count-1)/count+alignment-1)&^(alignment-1))

	room := each
	for _, b := range blocks {
		for len(b) > 0 {
			if room == 0 {
				c.flush(p, h)
				room = each
			}
			n := min(room, len(b))
			c.pieces = append(c.pieces, b[:n])
			b, room = b[n:], room-n
		}
	}
	return c.flush(p, h)
}

func (c *Cutter) flush(p Port, h *Header) uint64 {
	ticket := p.Send(h, c.pieces)
	clear(c.pieces)
	c.pieces = c.pieces[:0]
	return ticket
}
