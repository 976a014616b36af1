package service

import (
	"context"
	"errors"
	"time"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/membership"
)

// lookInterval is how often a world is asked whether it should end.
const lookInterval = 20 * time.Millisecond

// A keeper has the rank's world whenever no driver does. It lends only a world
// that no earlier session has used, so a driver starts as a new process would.
type keeper struct {
	rank backend.Rank

	loans    chan backend.LocalComm
	returns  chan backend.LocalComm
	deserted chan struct{} // holds a value if the next epoch may count on a driver that has gone

	finished chan struct{} // closed once outcome is set
	outcome  error
	done     chan struct{} // closed once err is set
	err      error
}

func startKeeper(ctx context.Context, rank backend.Rank) *keeper {
	k := &keeper{
		rank: rank, loans: make(chan backend.LocalComm), returns: make(chan backend.LocalComm),
		deserted: make(chan struct{}, 1), finished: make(chan struct{}), done: make(chan struct{}),
	}
	go func() {
		defer close(k.done)
		err := k.run(ctx)
		if errors.Is(err, membership.ErrFinished) {
			rank.Logger().Info("the job has finished; this rank is idle until it is stopped")
			k.outcome = err
			close(k.finished)
			<-ctx.Done()
		}
		if ctx.Err() == nil {
			k.err = err
		}
	}()
	return k
}

func (k *keeper) run(ctx context.Context) error {
	world, err := k.rank.Join(ctx)
	for err == nil {
		k.rank.Logger().Info("in a new epoch", "epoch", world.Epoch(), "rank", world.Rank(), "size", world.Size())
		if world.Verdict().HasState { // the report of a driver that has gone since
			world.Abort(fault.ErrPeerLost, "its driver went away during Reform")
		}
		if world = k.hold(ctx, world); ctx.Err() != nil {
			return ctx.Err()
		}
		world, err = k.reform(ctx, world)
	}
	return err
}

func (k *keeper) reform(ctx context.Context, world backend.LocalComm) (backend.LocalComm, error) {
	vacant := membership.Progress{Vacant: true} // even if the next driver already waits
	next, err := backend.Local(world.Reform(ctx, vacant))
	if errors.Is(err, fault.ErrEvicted) { // twice means that a namesake has taken over
		return backend.Local(world.Reform(ctx, vacant))
	}
	return next, err
}

func spent(world backend.LocalComm) bool {
	return world.Err() != nil || world.Wanted() || world.Deserted()
}

// hold lends the world until its epoch should end. It returns the rank's latest
// world, which is another if a driver has reformed.
func (k *keeper) hold(ctx context.Context, world backend.LocalComm) backend.LocalComm {
	look := time.NewTicker(lookInterval)
	defer look.Stop()
	for ctx.Err() == nil && !spent(world) {
		select {
		case k.loans <- world:
			world = <-k.returns
		case <-k.deserted:
			world.Abort(fault.ErrPeerLost, "its driver went away while the epoch was forming")
		case <-world.Done():
		case <-look.C:
		case <-ctx.Done():
		}
	}
	return world
}

// borrow waits for a sound world, which the caller must give back.
func (k *keeper) borrow(ctx context.Context) (backend.LocalComm, error) {
	for {
		select {
		case world := <-k.loans:
			if !spent(world) {
				return world, nil
			}
			k.giveBack(world)
		case <-k.finished:
			return nil, k.outcome
		case <-k.done:
			if k.err != nil {
				return nil, k.err
			}
			return nil, errStopping
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (k *keeper) giveBack(world backend.LocalComm) { k.returns <- world }

// arrive says that a driver waits for a world.
func (k *keeper) arrive() {
	select {
	case <-k.deserted:
	default:
	}
	k.rank.SetIdle(false)
}

// depart says that the driver has gone. If it was waiting for an epoch, that
// may yet open with this rank in it, and must then be ended.
func (k *keeper) depart(waiting bool) {
	k.rank.SetIdle(true)
	if waiting {
		select {
		case k.deserted <- struct{}{}:
		default:
		}
	}
}
