// Package elastic keeps a job going while ranks die, leave and join.
//
// The job is a [State] that all ranks share and a sequence of steps that change
// it. Each step is applied by all surviving ranks or by none. A failed step is
// computed again by whoever is left, and newcomers copy the state first.
//
//	g, err := elastic.New(ctx, comm, model)
//	if err != nil {
//		return err
//	}
//	defer g.Close()
//	for g.Committed() < steps {
//		err := g.Step(ctx, func(ctx context.Context, s elastic.Step) error {
//			model.Gradient(grad, s.Number, s.Comm.Rank(), s.Comm.Size())
//			return client.Allreduce(ctx, s.Comm, grad, grad, client.Avg)
//		}, func() error { return model.Update(grad) })
//		if err != nil {
//			return err
//		}
//	}
//	return g.Finish(ctx)
package elastic

import (
	"context"
	"errors"
	"io"
	"os/signal"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/membership"
	"github.com/rankmesh/rankmesh/internal/recorder"
)

// Errors of this package, for [errors.Is].
var (
	// ErrLeft means that the rank was asked to leave, and has. The job
	// is not complete: exit with a status other than 0 if the process should
	// be replaced, as under a Kubernetes Job.
	ErrLeft = commit.ErrLeft
	// ErrFinished means that the job finished without this rank, whose state
	// is therefore not the final one. [client.Join] returns it too. It is no
	// failure: call [Idle] and exit with status 0.
	ErrFinished = membership.ErrFinished
	// ErrStateLost means that no rank and no checkpoint holds the job's state.
	ErrStateLost = commit.ErrStateLost
)

// State is all that a newcomer needs to take part: weights, the optimizer's
// moments, the place in the data. Its length may change as the job goes on.
type State interface {
	// Save writes the state and does not change it.
	Save(io.Writer) error
	// Load replaces the whole state by what Save wrote on some rank.
	Load(io.Reader) error
}

// A Step is one attempt at a step.
type Step struct {
	// Number counts from 0: it is the number of steps committed before.
	Number int64
	// Comm is the world. Its rank and size can change between attempts.
	Comm *client.Comm

	_ struct{}
}

// A Group is one rank's part in an elastic job. Only Leave may be called
// concurrently with other methods; to interrupt one, cancel its context.
type Group struct {
	world   world
	machine *commit.Machine
	busy    bool
	ended   error // what calls return once the rank has left or closed
	release func()
}

// New returns once this rank holds the job's state. That comes from a running
// rank, else from the newest checkpoint of any rank, else from s on rank 0. If
// the job has begun and neither of the first two has it, New gives
// [ErrStateLost].
//
// The group owns c, which must be a world, and closes it if New fails. No
// collective may run between Join and New, because a newcomer's peers are in
// the middle of the job: such set-up belongs in [OnReform].
//
// From now on SIGTERM makes the rank leave at the end of a step, so the
// program should not cancel ctx on that signal.
func New(ctx context.Context, c *client.Comm, s State, opts ...Option) (*Group, error) {
	if ctx == nil || c.Size() == 0 || s == nil {
		return nil, errors.Join(fault.Invalid("elastic.New needs a context, a world from Join or Dial, and a State, and one is nil"), c.Close())
	}
	o, err := resolve(opts)
	g := &Group{world: world{comm: c, state: s, log: backendOf(c).Logger(), onReform: o.onReform}}
	if err == nil {
		g.world.saver, err = newSaver(o, s, g.world.log)
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	g.world.saver.record = g.world.record
	g.machine = commit.New(&g.world)
	if len(o.signals) > 0 {
		g.world.leave, g.release = signal.NotifyContext(context.Background(), o.signals...)
	} else {
		g.world.leave, g.release = context.WithCancel(context.Background())
	}
	g.world.leave, g.world.askToLeave = context.WithCancel(g.world.leave)
	if err := g.run(ctx, func() error { return g.machine.Start(ctx) }); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// Step commits one step. It calls compute, which does the step's collectives
// and keeps their result aside, without changing the State. Once all ranks have
// the result, it calls apply, which changes the State and does not communicate.
// The commit costs one allreduce of a few bytes.
//
// If another rank fails, compute runs again in the next epoch, so it must pass
// on the errors of its collectives, wrapped with %w if at all. apply runs once.
// After an eviction the rank copies the state anew, and if all holders were
// lost, Step goes back to a checkpoint and returns nil without a step: so
// count steps by [Group.Committed] and [Step.Number].
//
// Step returns an error of compute or apply, a mismatch, the end of ctx, or the
// last error of a step that keeps failing. The other ranks then carry on once
// this one has called Step again or Close. If Step was interrupted after
// compute, the next call may commit that step, with the earlier apply.
func (g *Group) Step(ctx context.Context, compute func(context.Context, Step) error, apply func() error) error {
	if compute == nil || apply == nil {
		return fault.Invalid("Step needs both a compute and an apply function")
	}
	return g.run(ctx, func() error {
		start := time.Now()
		err := g.machine.Step(ctx, func() error {
			return compute(ctx, Step{Number: g.Committed(), Comm: g.world.comm})
		}, apply)
		if err == nil {
			g.world.record(recorder.Step, g.Committed(), start, nil)
			g.world.saver.saveIfDue(g.Committed())
		}
		return err
	})
}

// run guards a call, and saves what can be saved if the rank cannot go on.
func (g *Group) run(ctx context.Context, f func() error) error {
	switch {
	case !g.valid() || ctx == nil:
		return fault.Invalid("the group or the context is nil; use a group from elastic.New")
	case g.ended != nil:
		return g.ended
	case g.busy:
		return fault.Invalid("Step and Finish cannot be called from inside a step")
	}
	g.busy = true
	defer func() { g.busy = false }()
	err := f()
	switch {
	case errors.Is(err, ErrLeft) && g.world.othersStay:
		// The others wait for this rank to go, so its checkpoint comes second.
		g.ended = err
		g.logFailure(g.world.comm.Close())
		g.logFailure(g.save())
	case errors.Is(err, ErrLeft):
		// A new run may start as soon as the last rank has gone.
		g.ended = err
		if err := errors.Join(g.save(), g.world.comm.Close()); err != nil {
			return err
		}
	case errors.Is(err, membership.ErrWiped):
		g.logFailure(g.save())
	}
	return err
}

func (g *Group) save() error {
	if p := g.machine.Progress(); p.HasState {
		return g.world.saver.save(p.Applied)
	}
	return nil
}

func (g *Group) logFailure(err error) {
	if err != nil {
		g.world.log.Error("could not leave in good order", "error", err)
	}
}

// Committed returns the number of steps in the State.
func (g *Group) Committed() int64 {
	if !g.valid() {
		return 0
	}
	return g.machine.Progress().Applied
}

// valid reports whether g came from a New that succeeded.
func (g *Group) valid() bool { return g != nil && g.machine != nil }

// Rank returns this rank's number in its latest epoch, for instance to decide
// who prints.
func (g *Group) Rank() int {
	if !g.valid() {
		return client.NoRank
	}
	return g.world.comm.Rank()
}

// Size returns the number of ranks in this rank's latest epoch.
func (g *Group) Size() int {
	if !g.valid() {
		return 0
	}
	return g.world.comm.Size()
}

// Leave does what SIGTERM does. The rank takes part in one more commit, which
// tells the others, and the Step after that returns [ErrLeft]. A rank that is
// waiting for an epoch leaves within two seconds.
func (g *Group) Leave() {
	if g.valid() {
		g.world.askToLeave()
	}
}

// Finish writes a last checkpoint and records that the job is complete, so that
// waiting and restarted ranks get [ErrFinished]. Every rank calls it after the
// same step, but it waits for no other.
func (g *Group) Finish(ctx context.Context) error {
	return g.run(ctx, func() error {
		if g.world.saver.writer {
			if err := g.save(); err != nil {
				return err
			}
		}
		return g.machine.Finish(ctx)
	})
}

// Close leaves the job. It is idempotent and safe on nil.
func (g *Group) Close() error {
	if !g.valid() {
		return nil
	}
	g.ended = fault.New(fault.ErrClosed, "the elastic group is closed")
	g.world.askToLeave()
	g.release()
	return g.world.comm.Close()
}
