package client

import (
	"context"
	"math"

	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/view"
	"github.com/rankmesh/rankmesh/server"
)

const (
	// NoRank is the neighbor beyond the edge of a grid, MPI's MPI_PROC_NULL.
	// Sending to it or receiving from it does nothing and succeeds.
	NoRank = -1
	// AnySource receives a message from any rank.
	AnySource = -2
	// AnyTag receives a message with any tag.
	AnyTag = -1
)

// An Envelope describes a message that was received.
type Envelope struct {
	Source, Tag int // the sender's rank, and the tag that it gave
	Count       int // the elements written, at the front of the buffer

	_ struct{}
}

// Send passes buf to rank dest under a tag from 0 to 2³¹-1. It only reads buf,
// and blocks until buf may be reused, which for a large message may be when
// dest receives it: ranks that swap data use [Sendrecv]. Of two messages from
// one rank that fit a receive, the first sent is the first received. Messages
// and collectives do not order each other.
//
// A rank or tag out of range gives [ErrInvalidArgument], which breaks nothing.
// Any other error ends the epoch.
func Send[T any](ctx context.Context, c *Comm, buf []T, dest, tag int) error {
	m, err := newMessage(ctx, c, outgoing, buf, dest, tag)
	if err != nil {
		return err
	}
	_, err = c.transfer(ctx, m)
	return err
}

// ISend starts [Send] and returns at once. The call uses ctx and buf until the
// [Request] completes, which also reports any error.
func ISend[T any](ctx context.Context, c *Comm, buf []T, dest, tag int) *Request {
	m, err := newMessage(ctx, c, outgoing, buf, dest, tag)
	if err != nil {
		return &Request{pending: finished{err}}
	}
	return c.startTransfer(ctx, m)
}

// Recv blocks until a message from source with the given tag is in buf. They
// may be [AnySource] and [AnyTag]. The message may be shorter than buf, whose
// rest then stays untouched.
//
// A rank or tag out of range gives [ErrInvalidArgument], which breaks nothing.
// Any other error ends the epoch, such as [ErrMismatch] for a message that is
// longer than buf or of another type.
func Recv[T any](ctx context.Context, c *Comm, buf []T, source, tag int) (Envelope, error) {
	m, err := newMessage(ctx, c, incoming, buf, source, tag)
	if err != nil {
		return Envelope{}, err
	}
	return c.transfer(ctx, m)
}

// IRecv starts [Recv] and returns at once. The call uses ctx and buf until the
// [Request] completes, which also reports any error. [Request.Envelope] then
// describes the message. Of two receives that fit a message, the first started
// takes it.
func IRecv[T any](ctx context.Context, c *Comm, buf []T, source, tag int) *Request {
	m, err := newMessage(ctx, c, incoming, buf, source, tag)
	if err != nil {
		return &Request{pending: finished{err}}
	}
	return c.startTransfer(ctx, m)
}

// Sendrecv makes a [Send] and a [Recv] at the same time, so ranks that swap or
// shift data cannot deadlock. It blocks until both are complete. The slices
// must not overlap, and send is only read.
//
// If the arguments of either are refused with [ErrInvalidArgument], neither is
// made and nothing breaks. Any other error ends the epoch.
func Sendrecv[T any](ctx context.Context, c *Comm, send []T, dest, sendTag int, recv []T, source, recvTag int) (Envelope, error) {
	out, err := newMessage(ctx, c, outgoing, send, dest, sendTag)
	if err != nil {
		return Envelope{}, err
	}
	in, err := newMessage(ctx, c, incoming, recv, source, recvTag)
	if err != nil {
		return Envelope{}, err
	}
	if view.Overlap(out.data, in.data) {
		return Envelope{}, fault.Invalid("send and recv overlap, and Sendrecv does not work in place; pass separate slices")
	}
	sending := c.startTransfer(ctx, out)
	envelope, err := c.transfer(ctx, in)
	if sendErr := sending.Wait(); err == nil && sendErr != nil {
		return Envelope{}, sendErr
	}
	return envelope, err
}

type direction bool

const (
	outgoing direction = false
	incoming direction = true
)

// A message is a send or a receive whose arguments were accepted.
type message struct {
	direction direction
	peer, tag int
	element   colls.Type
	data      []byte
}

func newMessage[T any](ctx context.Context, c *Comm, d direction, buf []T, peer, tag int) (message, error) {
	element, err := colls.TypeOf[T]()
	if err != nil {
		return message{}, err
	}
	if err := c.ready(ctx); err != nil {
		return message{}, err
	}
	if (tag < 0 || tag > math.MaxInt32) && (d == outgoing || tag != AnyTag) {
		return message{}, fault.Invalid("the tag is %d; use 0 to %d, or AnyTag to receive", tag, math.MaxInt32)
	}
	switch {
	case peer == NoRank, peer == AnySource && d == incoming:
	case d == incoming:
		err = c.checkRank("source", peer)
	default:
		err = c.checkRank("dest", peer)
	}
	return message{direction: d, peer: peer, tag: tag, element: element, data: view.Bytes(buf)}, err
}

func (c *Comm) checkRank(role string, rank int) error {
	if size := c.Size(); rank < 0 || rank >= size {
		return fault.Invalid("%s %d is not in a communicator of %d ranks; use 0 to %d", role, rank, size, size-1)
	}
	return nil
}

func (c *Comm) startTransfer(ctx context.Context, m message) *Request {
	var watch *sendWatch
	if m.direction == outgoing && c.backend.Debug() {
		watch = new(watchSend(c, "send", "", m.data))
	}
	r, t := new(Request), c.order.enter(m)
	r.pending = spawn(func() (err error) {
		if r.envelope, err = c.takeTurn(ctx, t); watch != nil {
			return watch.verify(err)
		}
		return err
	})
	return r
}

// transfer makes a blocking send or receive, which needs a turn only if others
// are still on their way to the backend.
func (c *Comm) transfer(ctx context.Context, m message) (Envelope, error) {
	if c.order.idle() {
		return c.post(ctx, m, nil)
	}
	return c.takeTurn(ctx, c.order.enter(m))
}

func (c *Comm) takeTurn(ctx context.Context, t *turn) (Envelope, error) {
	leave := func() { c.order.leave(t) }
	defer leave()
	t.wait(ctx)
	return c.post(ctx, t.message, leave)
}

func (c *Comm) post(ctx context.Context, m message, posted func()) (Envelope, error) {
	args := server.Message{Peer: m.peer, Tag: m.tag, Type: m.element, Data: m.data, Posted: posted}
	switch {
	case m.peer == NoRank && m.direction == incoming:
		return Envelope{Source: NoRank, Tag: AnyTag}, nil
	case m.peer == NoRank:
		return Envelope{}, nil
	case m.direction == outgoing:
		return Envelope{}, c.backend.Send(ctx, args)
	case m.peer == AnySource:
		args.Peer = server.Any
	}
	e, err := c.backend.Recv(ctx, args)
	return Envelope{Source: e.Source, Tag: e.Tag, Count: e.Count}, err
}
