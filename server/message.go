package server

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/p2p"
)

// A messageRequest is a send or a receive in flight.
type messageRequest struct {
	request
	envelope backend.Envelope
}

func (r *messageRequest) Envelope() backend.Envelope { return r.envelope }

// Post implements backend.Comm.
func (c *comm) Post(ctx context.Context, m backend.Message) backend.MessageRequest {
	j := job{descriptor: calllog.Descriptor{Collective: "recv", Type: m.Type.String()}, recvBytes: len(m.Data)}
	start, lowest := c.office.Recv, backend.Any
	if m.Send {
		j.descriptor.Collective, j.sendBytes, j.recvBytes = "send", len(m.Data), 0
		start, lowest = c.office.Send, 0
	}
	switch name := j.descriptor.Collective; {
	case m.Peer < lowest || m.Peer >= c.Size():
		return backend.Completed{Err: fault.Invalid("%s: rank %d is not in a communicator of %d ranks", name, m.Peer, c.Size())}
	case m.Tag < lowest:
		return backend.Completed{Err: fault.Invalid("%s: tag %d is negative; use 0 or more", name, m.Tag)}
	case m.Type.Size() > 0 && len(m.Data)%m.Type.Size() != 0:
		return backend.Completed{Err: fault.Invalid("%s: %d bytes are not a whole number of %s", name, len(m.Data), m.Type)}
	}
	op := &p2p.Op{Peer: m.Peer, Tag: m.Tag, Type: m.Type, Data: m.Data}
	if m.Peer != backend.Any {
		op.Peer = c.members[m.Peer]
	}
	title := func() string {
		return fmt.Sprintf("%s (peer %s, tag %s)", j.descriptor.Collective, numberOrAny(m.Peer), numberOrAny(m.Tag))
	}

	began, watch := time.Now(), c.watch(ctx, &j, 0)
	ticket := c.beginMessage(j.descriptor.Collective, op.Peer, m.Tag, len(m.Data), began)
	start(op)
	r := &messageRequest{request: request{done: make(chan struct{})}}
	go func() {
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
		elapsed := time.Since(began)
		c.epoch.rank.recorder.End(ticket, elapsed, op.Peer, err != nil)
		watch.end(c, elapsed, err)
		if err == nil && !m.Send {
			r.envelope = backend.Envelope{Source: slices.Index(c.members, op.Peer), Tag: op.Tag, Count: len(op.Data) / max(m.Type.Size(), 1)}
		}
		r.finish(err)
	}()
	return r
}

func numberOrAny(n int) string {
	if n == backend.Any {
		return "any"
	}
	return strconv.Itoa(n)
}
