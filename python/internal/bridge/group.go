package bridge

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
	"github.com/rankmesh/rankmesh/internal/fault"
)

type groupOptions struct {
	CheckpointDir      string
	CheckpointEvery    int64
	CheckpointInterval time.Duration
	CheckpointBlocking bool
	StepTimeout        time.Duration
	VerifyEvery        int64
	// Go handles these, since Python's handlers do not run while PyTorch waits for a peer.
	LeaveOn []syscall.Signal
}

func (o groupOptions) list() []elastic.Option {
	var signals []os.Signal
	for _, s := range o.LeaveOn {
		signals = append(signals, s)
	}
	list := []elastic.Option{
		elastic.CheckpointDir(o.CheckpointDir), elastic.CheckpointEvery(o.CheckpointEvery), elastic.CheckpointInterval(o.CheckpointInterval),
		elastic.StepTimeout(o.StepTimeout), elastic.VerifyEvery(o.VerifyEvery), elastic.LeaveOn(signals...),
	}
	if o.CheckpointBlocking {
		list = append(list, elastic.CheckpointBlocking())
	}
	return list
}

// A group is an elastic.Group whose state and steps are Python's.
type group struct {
	*elastic.Group
	// upcalls is shared by all the group's commands, since package elastic may
	// begin a Save in one call and need it in the next.
	upcalls upcalls

	mu    sync.Mutex   // held through each command but "leave"
	world *client.Comm // the latest that Python has been given
}

// progress is the result of a group's commands.
type progress struct {
	Handle    int64 `json:"handle,omitempty"`
	Committed int64 `json:"committed"`
	Rank      int   `json:"rank"`
	Size      int   `json:"size"`
}

func (g *group) progress() progress {
	return progress{Committed: g.Committed(), Rank: g.Rank(), Size: g.Size()}
}

func newGroup(ctx context.Context, c *command) (any, error) {
	world, err := client.Join(ctx, c.Config)
	if err != nil {
		return nil, err
	}
	g := &group{upcalls: c.upcalls}
	if g.Group, err = elastic.New(ctx, world, g, c.Group.list()...); err != nil {
		return nil, err
	}
	p := g.progress()
	p.Handle = newHandle(g)
	return p, nil
}

func (g *group) run(ctx context.Context, c *command) (any, error) {
	if c.Name == "leave" {
		g.Leave()
		return nil, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	var err error
	switch c.Name {
	case "step":
		err = g.Step(ctx, g.compute, func() error { return g.upcalls.call("apply", nil, nil) })
	case "finish":
		err = g.Finish(ctx)
	case "close":
		err = g.Close()
	case "progress":
	default:
		err = fault.Invalid("a group has no command %q; install the package again", c.Name)
	}
	return g.progress(), err
}

func (g *group) compute(ctx context.Context, s elastic.Step) error {
	attempt := struct {
		Number int64        `json:"number"`
		World  *description `json:"world"` // only if it is new
	}{Number: s.Number}
	if s.Comm != g.world {
		g.world = s.Comm
		attempt.World, _ = describeWorld(s.Comm, nil)
	}
	// Python's calls have contexts of their own, so only an abort ends them.
	defer context.AfterFunc(ctx, func() { backendOf(s.Comm).Abort(client.ErrAborted, context.Cause(ctx).Error()) })()
	err := g.upcalls.call("compute", attempt, nil)
	// PyTorch keeps only the text of an error in the backward pass, and the
	// class decides whether the step runs again.
	if failure := backendOf(s.Comm).Err(); failure != nil && errors.Is(err, errCallFailed) {
		return failure
	}
	return err
}

func (g *group) Save(w io.Writer) error { return g.stream("save", w) }
func (g *group) Load(r io.Reader) error { return g.stream("load", r) }

func (g *group) stream(name string, s any) error {
	id := newHandle(s)
	defer handles.Delete(id)
	return g.upcalls.call(name, id, nil)
}
