package server

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/colls"
	"github.com/rankmesh/rankmesh/internal/membership"
)

// Any matches every peer or tag in a receive.
//
// Deprecated: use client.AnySource and client.AnyTag.
const Any = backend.Any

// Rank is one process's membership of a job, through all its epochs.
//
// Deprecated: use client.Join.
type Rank struct {
	rank backend.Rank
	_    [0]func()
}

// Comm is an ordered group of the ranks of one epoch.
//
// Deprecated: use client.Comm.
type Comm struct {
	comm backend.LocalComm
	_    [0]func()
}

// Request is a call that runs in the background.
//
// Deprecated: use client.Request.
type Request struct{ request backend.Request }

// Message is the arguments of a send or a receive.
//
// Deprecated: use client.Send and client.Recv.
type Message struct {
	Peer, Tag int // a receive may give Any for either
	Type      colls.Type
	Data      []byte
	// Posted, if set, is called once the operation has its place in the order
	// of matching. It is not called if the arguments are refused.
	Posted func()

	_ struct{}
}

// Envelope describes a received message. Count is in elements.
//
// Deprecated: use client.Envelope.
type Envelope struct {
	Source, Tag, Count int

	_ struct{}
}

// Start makes a rank listen and registers it with its job.
//
// Deprecated: use client.Join.
func Start(ctx context.Context, cfg Config) (*Rank, error) {
	r, err := Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	r.SetReportsState(false)
	return &Rank{rank: r}, nil
}

// Join starts a rank and returns its first world.
//
// Deprecated: use client.Join.
func Join(ctx context.Context, cfg Config) (*Comm, error) {
	r, err := Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	return exported(backend.JoinOrClose(ctx, r.rank))
}

func exported(c backend.Comm, err error) (*Comm, error) {
	if c == nil {
		return nil, err
	}
	local, err := backend.Local(c, err)
	return &Comm{comm: local}, err
}

// Join waits for an epoch that has this rank in it.
func (r *Rank) Join(ctx context.Context) (*Comm, error) { return exported(r.rank.Join(ctx)) }

// Addr returns the address that the rank listens on, or nil.
func (r *Rank) Addr() net.Addr { return r.rank.Addr() }

// FailureTimeout returns how long a peer may be silent.
func (r *Rank) FailureTimeout() time.Duration { return r.rank.FailureTimeout() }

// Logger returns the rank's logger.
func (r *Rank) Logger() *slog.Logger { return r.rank.Logger() }

// SetIdle says whether the rank lacks a program to make its calls.
func (r *Rank) SetIdle(idle bool) { r.rank.SetIdle(idle) }

// Close leaves the job.
func (r *Rank) Close() error { return r.rank.Close() }

// Wait blocks until the call is over.
func (r *Request) Wait() error { return r.request.Wait() }

// Done is closed once the call is over.
func (r *Request) Done() <-chan struct{} { return r.request.Done() }

// Rank returns this process's rank.
func (c *Comm) Rank() int { return c.comm.Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.comm.Size() }

// Epoch returns the epoch's number.
func (c *Comm) Epoch() int64 { return c.comm.Epoch() }

// IsWorld reports whether c came from Join or Reform.
func (c *Comm) IsWorld() bool { return c.comm.IsWorld() }

// Members returns the members in rank order.
func (c *Comm) Members() []membership.Member { return c.comm.Members() }

// Topology returns the grid or graph, or nil.
func (c *Comm) Topology() *colls.Topology { return c.comm.Topology() }

// Logger returns the rank's logger.
func (c *Comm) Logger() *slog.Logger { return c.comm.Logger() }

// Debug reports whether the costly checks are on.
func (c *Comm) Debug() bool { return c.comm.Debug() }

// Do runs a collective.
func (c *Comm) Do(ctx context.Context, call *colls.Call) error { return c.comm.Do(ctx, call) }

// Start starts a collective.
func (c *Comm) Start(ctx context.Context, call *colls.Call) *Request {
	return &Request{c.comm.Start(ctx, call)}
}

// Split groups the ranks by color.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	return exported(c.comm.Split(ctx, color, key))
}

// Dup returns the same group with an order of calls of its own.
func (c *Comm) Dup(ctx context.Context) (*Comm, error) { return exported(c.comm.Dup(ctx)) }

// Cart lays the ranks out on a grid.
func (c *Comm) Cart(ctx context.Context, dims []int, periods []bool) (*Comm, error) {
	return exported(c.comm.Cart(ctx, dims, periods))
}

// CartSub splits a grid.
func (c *Comm) CartSub(ctx context.Context, remain []bool) (*Comm, error) {
	return exported(c.comm.CartSub(ctx, remain))
}

// Graph gives each rank its neighbours.
func (c *Comm) Graph(ctx context.Context, sources, destinations []int) (*Comm, error) {
	return exported(c.comm.Graph(ctx, sources, destinations))
}

// Reform returns the world of the next epoch.
func (c *Comm) Reform(ctx context.Context, progress membership.Progress) (*Comm, error) {
	return exported(c.comm.Reform(ctx, progress))
}

// Verdict returns what was decided about the last step.
func (c *Comm) Verdict() membership.Verdict { return c.comm.Verdict() }

// Wanted reports whether a newcomer waits or a member has asked to reform.
func (c *Comm) Wanted() bool { return c.comm.Wanted() }

// Finish records that the run is complete.
func (c *Comm) Finish(ctx context.Context, progress membership.Progress) error {
	return c.comm.Finish(ctx, progress)
}

// Abort ends the epoch and blames this rank.
func (c *Comm) Abort(class error, reason string) { c.comm.Abort(class, reason) }

// Done is closed once the epoch has failed or this rank has left it.
func (c *Comm) Done() <-chan struct{} { return c.comm.Done() }

// Err returns why Done is closed, or nil.
func (c *Comm) Err() error { return c.comm.Err() }

// Leave ends the rank's part in the epoch, but keeps it in the job.
func (c *Comm) Leave() error { return c.comm.Leave() }

// Deserted reports whether a member has said goodbye.
func (c *Comm) Deserted() bool { return c.comm.Deserted() }

// Close closes the communicator, and the rank if c is its current world.
func (c *Comm) Close() error { return c.comm.Close() }

// Send returns once the message has left, which need not wait for its receive.
func (c *Comm) Send(ctx context.Context, m Message) error { return c.post(ctx, m, true).Wait() }

// Recv waits for the first message that matches, which must fit in m.Data.
func (c *Comm) Recv(ctx context.Context, m Message) (Envelope, error) {
	r := c.post(ctx, m, false)
	if err := r.Wait(); err != nil {
		return Envelope{}, err
	}
	e := r.Envelope()
	return Envelope{Source: e.Source, Tag: e.Tag, Count: e.Count}, nil
}

func (c *Comm) post(ctx context.Context, m Message, send bool) backend.MessageRequest {
	r := c.comm.Post(ctx, backend.Message{Send: send, Peer: m.Peer, Tag: m.Tag, Type: m.Type, Data: m.Data})
	if _, refused := r.(backend.Completed); !refused && m.Posted != nil {
		m.Posted()
	}
	return r
}
