package server

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/ledger"
	"github.com/rankmesh/rankmesh/server/internal/post"
)

// Any matches every peer or tag in a receive.
const Any = post.Any

// A Message is the arguments of a send or a receive.
type Message struct {
	Peer, Tag int // a receive may give Any for either
	Type      colls.Type
	Data      []byte
	// Posted, if set, is called once the operation has its place in the order
	// of matching. It is not called if the arguments are refused.
	Posted func()

	_ struct{}
}

// An Envelope describes a received message. Count is in elements.
type Envelope struct {
	Source, Tag, Count int

	_ struct{}
}

// Send returns once the message has left, which need not wait for its receive.
func (c *Comm) Send(ctx context.Context, m Message) error {
	_, err := c.exchange(ctx, m, true)
	return err
}

// Recv waits for the first message that matches, which must fit in m.Data.
func (c *Comm) Recv(ctx context.Context, m Message) (Envelope, error) {
	op, err := c.exchange(ctx, m, false)
	if err != nil {
		return Envelope{}, err
	}
	return Envelope{Source: slices.Index(c.members, op.Peer), Tag: op.Tag, Count: len(op.Data) / max(m.Type.Size(), 1)}, nil
}

func (c *Comm) exchange(ctx context.Context, m Message, sending bool) (*post.Op, error) {
	j := job{descriptor: ledger.Descriptor{Collective: "recv", Type: m.Type.String()}, recvBytes: len(m.Data)}
	start, lowest := c.office.Recv, Any
	if sending {
		j.descriptor.Collective, j.sendBytes, j.recvBytes = "send", len(m.Data), 0
		start, lowest = c.office.Send, 0
	}
	switch name := j.descriptor.Collective; {
	case m.Peer < lowest || m.Peer >= c.Size():
		return nil, fault.Invalid("%s: rank %d is not in a communicator of %d ranks", name, m.Peer, c.Size())
	case m.Tag < lowest:
		return nil, fault.Invalid("%s: tag %d is negative; use 0 or more", name, m.Tag)
	case m.Type.Size() > 0 && len(m.Data)%m.Type.Size() != 0:
		return nil, fault.Invalid("%s: %d bytes are not a whole number of %s", name, len(m.Data), m.Type)
	}
	op := &post.Op{Peer: m.Peer, Tag: m.Tag, Type: m.Type, Data: m.Data}
	if m.Peer != Any {
		op.Peer = c.members[m.Peer]
	}
	title := func() string {
		return fmt.Sprintf("%s (peer %s, tag %s)", j.descriptor.Collective, numberOrAny(m.Peer), numberOrAny(m.Tag))
	}

	began, watch := time.Now(), c.watch(ctx, &j, 0)
	start(op)
	if m.Posted != nil {
		m.Posted()
	}
	waiting := ""
	select {
	case <-op.Done:
	case <-ctx.Done():
		select {
		case <-op.Done:
		default:
			waiting = c.mail.Waiting()
			c.cancelled(ctx, title())
			<-op.Done
		}
	}
	err := op.Err
	if err != nil && c.Err() != nil {
		err = c.report(ctx, title(), waiting)
	}
	watch.end(c, time.Since(began), err)
	return op, err
}

func numberOrAny(n int) string {
	if n == Any {
		return "any"
	}
	return strconv.Itoa(n)
}
