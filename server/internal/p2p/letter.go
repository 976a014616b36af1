package p2p

import (
	"bytes"
	"slices"

	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

const (
	// Messages that no receive has asked for are taken in up to softLimit.
	// They go on to hardLimit only while a receive waits behind them.
	softLimit  = 64 << 20
	hardLimit  = 1 << 30
	letterCost = 128
)

// A letter is a message that has begun to arrive.
type letter struct {
	source, tag int
	call        []byte
	total, got  uint64
	kept        []byte // what came before there was a receive
	op          *Op
}

func (op *Op) matches(l *letter) bool {
	return op.wants(l.source) && (op.Tag == Any || op.Tag == l.tag)
}

func (op *Op) wants(source int) bool { return op.Peer == Any || op.Peer == source }

// collect takes what a stream has brought. mu is held, as in all below.
func (o *Office) collect(s *transport.Stream) {
	for c := s.Peek(); c != nil && o.mesh.Err() == nil; c = s.Peek() {
		l := o.arriving[s]
		if l == nil {
			l = o.open(s.Peer(), int(c.Seq), bytes.Clone(c.Call), c.Total)
			o.arriving[s] = l
		}
		if uint64(c.Len) > l.total-l.got {
			_ = o.mesh.Fail(fault.ErrMismatch, l.source, "%s sent a message longer than it announced", o.mesh.Who(l.source))
			return
		}
		if l.op == nil && o.earlyLen > softLimit && !slices.ContainsFunc(o.recvs, func(op *Op) bool { return op.wants(l.source) }) {
			return
		}
		for _, p := range c.Pieces {
			o.fill(l, p)
		}
		s.Pop()
		if l.got == l.total {
			delete(o.arriving, s)
			o.deliver(l)
		}
	}
}

// open gives a new message to the first receive that matches it, or keeps it.
func (o *Office) open(source, tag int, call []byte, total uint64) *letter {
	l := &letter{source: source, tag: tag, call: call, total: total}
	if i := slices.IndexFunc(o.recvs, func(op *Op) bool { return op.matches(l) }); i >= 0 {
		op := o.recvs[i]
		o.recvs = slices.Delete(o.recvs, i, i+1)
		o.match(l, op)
	} else {
		o.early = append(o.early, l)
		o.earlyLen += letterCost
	}
	return l
}

func (o *Office) match(l *letter, op *Op) {
	from, to := o.mesh.Who(l.source), o.mesh.Who(o.self)
	var err error
	switch {
	case !bytes.Equal(l.call, op.call):
		err = o.mesh.Fail(fault.ErrMismatch, l.source, "with tag %d, %s sent type %q but %s receives type %q",
			l.tag, from, calllog.Decode(l.call).Type, to, op.Type)
	case l.total > uint64(len(op.Data)):
		err = o.mesh.Fail(fault.ErrMismatch, l.source, "with tag %d, %s sent count %d but %s has room for %d",
			l.tag, from, l.total/uint64(max(op.Type.Size(), 1)), to, len(op.Data)/max(op.Type.Size(), 1))
	}
	if err != nil {
		op.finish(err)
		return
	}
	copy(op.Data, l.kept)
	l.op, l.kept = op, nil
}

func (o *Office) fill(l *letter, p []byte) {
	switch {
	case l.op != nil:
		copy(l.op.Data[l.got:], p)
	case o.earlyLen+len(p) > hardLimit:
		_ = o.mesh.Fail(fault.ErrAborted, o.self, "%s holds over %d bytes of messages that it has not asked for: receive them in the order sent",
			o.mesh.Who(o.self), hardLimit)
		return
	default:
		l.kept = append(l.kept, p...)
		o.earlyLen += len(p)
	}
	l.got += uint64(len(p))
}

// deliver finishes a letter's receive if it has one and is complete.
func (o *Office) deliver(l *letter) {
	if op := l.op; op != nil && l.got == l.total {
		op.Peer, op.Tag, op.Data = l.source, l.tag, op.Data[:l.total]
		l.op = nil
		op.finish(nil)
	}
}
