// Package p2p matches tagged sends with receives on one communicator.
//
// Messages are sent at once, without asking the receiver. One that finds no
// receive waits in memory if there is room, and otherwise in its stream, which
// holds up its sender. Messages from one rank are matched in the order sent,
// and receives in the order posted.
package p2p

import (
	"slices"
	"time"

	"github.com/rankmesh/rankmesh/internal/colls"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/link"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

// Any matches every source or tag.
const Any = -1

// An Op is one send or receive. Peers are ranks of the world.
type Op struct {
	Peer, Tag int
	Type      colls.Type
	Data      []byte

	// Done is closed once Err is set and, for a receive, Peer, Tag and Data
	// describe the message.
	Done chan struct{}
	Err  error

	call   []byte
	stream *transport.Stream // nil for oneself and for Any
	ticket uint64
	since  time.Time
}

func (op *Op) finish(err error) {
	op.Err = err
	close(op.Done)
}

// An Office serves one communicator's messages.
type Office struct {
	mesh    *link.Mesh
	channel *link.Channel
	self    int
	members []int

	// The channel's lock guards the rest.
	cutter   chunk.Cutter
	sends    []*Op
	recvs    []*Op // not yet matched
	early    []*letter
	earlyLen int
	arriving map[*transport.Stream]*letter
	serving  chan struct{} // closed when no operation is pending; nil if none is
	closed   error
}

// New returns the office of the rank self among members.
func New(mesh *link.Mesh, channel *link.Channel, self int, members []int, chunkBytes int) *Office {
	o := &Office{
		mesh: mesh, channel: channel, self: self, members: members,
		cutter: chunk.Cutter{Size: chunkBytes}, arriving: map[*transport.Stream]*letter{},
	}
	channel.Serve(o.step)
	return o
}

// Send starts a send.
func (o *Office) Send(op *Op) {
	o.start(op, func() {
		if op.Peer == o.self {
			l := o.open(o.self, op.Tag, op.call, uint64(len(op.Data)))
			o.fill(l, op.Data)
			o.deliver(l)
			op.finish(o.mesh.Err())
			return
		}
		op.ticket = o.cutter.Send(op.stream, &chunk.Header{Seq: uint64(op.Tag), Call: op.call}, [][]byte{op.Data})
		o.sends = append(o.sends, op)
	})
}

// Recv starts a receive.
func (o *Office) Recv(op *Op) {
	o.start(op, func() {
		i := slices.IndexFunc(o.early, op.matches)
		if i < 0 {
			o.recvs = append(o.recvs, op)
			return
		}
		l := o.early[i]
		copy(o.early[1:], o.early[:i]) // costs no more than the search did
		o.early[0], o.early = nil, o.early[1:]
		o.earlyLen -= letterCost + len(l.kept)
		o.match(l, op)
		o.deliver(l)
	})
}

func (o *Office) start(op *Op, begin func()) {
	op.Done, op.since = make(chan struct{}), time.Now()
	op.call = (&calllog.Descriptor{Type: op.Type.String()}).Append(nil)
	o.channel.Lock()
	defer o.channel.Unlock()
	if err := o.mesh.Err(); err != nil {
		op.finish(err)
		return
	}
	if o.closed != nil {
		op.finish(o.closed)
		return
	}
	if op.Peer != Any && op.Peer != o.self {
		op.stream = o.channel.Port(op.Peer)
	}
	begin()
	if o.serving == nil && len(o.pending()) > 0 {
		o.serving = make(chan struct{})
	}
	o.channel.Wake()
}

// pending returns the operations that are not done. The lock is held.
func (o *Office) pending() []*Op {
	ops := slices.Concat(o.sends, o.recvs)
	for _, l := range o.arriving {
		if l.op != nil {
			ops = append(ops, l.op)
		}
	}
	return ops
}

func (o *Office) step() (awaited *transport.Stream) {
	for _, s := range o.channel.Streams() {
		o.collect(s)
	}
	o.review()
	ops := o.pending()
	if err := o.mesh.Err(); err != nil {
		o.channel.Recall()
		for _, op := range ops {
			op.finish(err)
		}
		ops, o.sends, o.recvs = nil, nil, nil
		clear(o.arriving)
	}
	if len(ops) > 0 {
		return ops[0].stream
	}
	if o.serving != nil {
		close(o.serving)
		o.serving = nil
	}
	return nil
}

// review finishes the sends that have left, and fails the epoch if an
// operation needs a rank that has gone. The lock is held.
func (o *Office) review() {
	o.sends = slices.DeleteFunc(o.sends, func(op *Op) bool {
		if op.stream.SendErr(op.ticket) != nil || !op.stream.Sent(op.ticket) {
			return false
		}
		op.finish(nil)
		return true
	})
	for s, l := range o.arriving {
		if l.op != nil {
			_ = s.RecvErr() // step reads the mesh's error
		}
	}
	for _, op := range o.recvs {
		if op.stream != nil {
			_ = op.stream.RecvErr()
		} else if op.Peer == Any && o.deserted() {
			_ = o.mesh.Fail(fault.ErrPeerLost, -1, "%s waits for a message, and all other ranks have left", o.mesh.Who(o.self))
		}
	}
}

func (o *Office) deserted() bool {
	if len(o.members) == 1 || slices.ContainsFunc(o.members, func(r int) bool { return r != o.self && !o.mesh.Left(r) }) {
		return false
	}
	return !slices.ContainsFunc(o.channel.Streams(), func(s *transport.Stream) bool { return !s.Exhausted() })
}

// Close refuses new operations and ends the unmatched receives, both with the
// given error. The channel that it returns is closed once the rest are done.
func (o *Office) Close(reason error) <-chan struct{} {
	o.channel.Lock()
	defer o.channel.Unlock()
	o.closed = reason
	for _, op := range o.recvs {
		op.finish(reason)
	}
	o.recvs = nil
	o.channel.Wake()
	if o.serving != nil {
		return o.serving
	}
	idle := make(chan struct{})
	close(idle)
	return idle
}
