package client

import (
	"context"
	"log/slog"

	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/membership"
	"github.com/rankmesh/rankmesh/server"
)

// A backend is a communicator, of a rank in this process or of a served one.
// Its exported methods mean what those of [server.Comm] do. It never sees a
// nil context, and it checks the arguments of collectives itself.
type backend interface {
	Rank() int
	Size() int
	Epoch() int64
	Members() []membership.Member
	Topology() *colls.Topology
	Logger() *slog.Logger
	Debug() bool

	// Do must keep nothing of the call once it returns.
	Do(ctx context.Context, call *colls.Call) error
	// start gives the call its place in the order before it returns, and may
	// keep it.
	start(ctx context.Context, call *colls.Call) pending
	Send(ctx context.Context, m server.Message) error
	Recv(ctx context.Context, m server.Message) (server.Envelope, error)

	// These return a nil backend with an error, and split with a negative color.
	split(ctx context.Context, color, key int) (backend, error)
	dup(ctx context.Context) (backend, error)
	cart(ctx context.Context, dims []int, periods []bool) (backend, error)
	cartSub(ctx context.Context, remain []bool) (backend, error)
	graph(ctx context.Context, sources, destinations []int) (backend, error)
	reform(ctx context.Context, progress membership.Progress) (backend, error)

	Verdict() membership.Verdict
	Wanted() bool
	Finish(ctx context.Context, progress membership.Progress) error
	Abort(class error, reason string)
	Close() error
}

// local is the backend of a rank in this process.
type local struct{ *server.Comm }

func asBackend(c *server.Comm, err error) (backend, error) {
	if c == nil {
		return nil, err
	}
	return local{c}, err
}

func (l local) start(ctx context.Context, call *colls.Call) pending { return l.Start(ctx, call) }

func (l local) split(ctx context.Context, color, key int) (backend, error) {
	return asBackend(l.Split(ctx, color, key))
}

func (l local) dup(ctx context.Context) (backend, error) { return asBackend(l.Dup(ctx)) }

func (l local) cart(ctx context.Context, dims []int, periods []bool) (backend, error) {
	return asBackend(l.Cart(ctx, dims, periods))
}

func (l local) cartSub(ctx context.Context, remain []bool) (backend, error) {
	return asBackend(l.CartSub(ctx, remain))
}

func (l local) graph(ctx context.Context, sources, destinations []int) (backend, error) {
	return asBackend(l.Graph(ctx, sources, destinations))
}

func (l local) reform(ctx context.Context, progress membership.Progress) (backend, error) {
	return asBackend(l.Reform(ctx, progress))
}
