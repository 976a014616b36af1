package server

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/recorder"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/p2p"
)

// A messageRequest is a send or a receive in flight. It has no goroutine.
type messageRequest struct {
	request
	op        p2p.Op
	comm      *comm
	ctx       context.Context
	peer, tag int // as the caller gave them

	ticket  recorder.Ticket
	watch   *watch
	unwatch func() bool // nil if ctx never ends
}

// Post implements backend.Comm.
func (c *comm) Post(ctx context.Context, m backend.Message) backend.MessageRequest {
	pending := p2p.Pending{Send: m.Send, Peer: m.Peer, Tag: m.Tag, Since: time.Now()}
	name, lowest := direction(m.Send), backend.Any
	j := job{descriptor: calllog.Descriptor{Collective: name, Type: m.Type.String()}, recvBytes: len(m.Data)}
	if m.Send {
		j.sendBytes, j.recvBytes, lowest = len(m.Data), 0, 0
	}
	switch {
	case m.Peer < lowest || m.Peer >= c.Size():
		return backend.Completed{Err: fault.Invalid("%s: rank %d is not in a communicator of %d ranks", name, m.Peer, c.Size())}
	case m.Tag < lowest:
		return backend.Completed{Err: fault.Invalid("%s: tag %d is negative; use 0 or more", name, m.Tag)}
	case m.Type.Size() > 0 && len(m.Data)%m.Type.Size() != 0:
		return backend.Completed{Err: fault.Invalid("%s: %d bytes are not a whole number of %s", name, len(m.Data), m.Type)}
	case m.Peer != backend.Any:
		pending.Peer = c.members[m.Peer]
	}
	r := &messageRequest{request: request{done: make(chan struct{})}, comm: c, ctx: ctx, peer: m.Peer, tag: m.Tag}
	r.op = p2p.Op{Pending: pending, Type: m.Type, Data: m.Data, Done: r.matcherDone}
	r.watch = c.watch(ctx, &j, 0)
	r.ticket = c.beginMessage(name, pending.Peer, m.Tag, len(m.Data), pending.Since)
	if ctx.Err() != nil {
		r.giveUp()
	} else if ctx.Done() != nil {
		r.unwatch = context.AfterFunc(ctx, r.giveUp)
	}
	c.matcher.Post(&r.op)
	return r
}

func (r *messageRequest) title() string {
	return fmt.Sprintf("%s (peer %s, tag %s)", direction(r.op.Send), numberOrAny(r.peer), numberOrAny(r.tag))
}

func (r *messageRequest) giveUp() {
	if c := r.comm; c.Err() == nil {
		c.gaveUpOn.CompareAndSwap(nil, new(c.messages.Waiting()))
		c.cancelled(r.ctx, r.title())
	}
}

// matcherDone may not block, which hooks and the report of a failure can.
func (r *messageRequest) matcherDone(err error) {
	if r.unwatch != nil {
		r.unwatch()
	}
	if err == nil && r.watch == nil {
		r.end(nil)
		return
	}
	_ = r.comm.endings.Add(func() { r.end(err) }) // it is never closed
}

func (r *messageRequest) end(err error) {
	c := r.comm
	if err != nil && c.Err() != nil {
		err = c.report(r.ctx, r.title(), *cmp.Or(c.gaveUpOn.Load(), new("")))
	}
	elapsed := time.Since(r.op.Since)
	c.epoch.rank.recorder.End(r.ticket, elapsed, r.op.Peer, err != nil)
	r.watch.end(c, elapsed, err)
	r.finish(err)
}

func (r *messageRequest) Envelope() backend.Envelope {
	if r.op.Send {
		return backend.Envelope{}
	}
	return backend.Envelope{Source: slices.Index(r.comm.members, r.op.Peer), Tag: r.op.Tag, Count: len(r.op.Data) / max(r.op.Type.Size(), 1)}
}

func numberOrAny(n int) string {
	if n == backend.Any {
		return "any"
	}
	return strconv.Itoa(n)
}
