package elastic

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/membership"
)

// world gives the commit protocol its links, its state and its checkpoints.
type world struct {
	comm       *client.Comm
	state      State
	log        *slog.Logger
	saver      saver
	onReform   []func(context.Context, *client.Comm) error
	leave      context.Context // ends when the rank is asked to leave
	askToLeave func()
	othersStay bool // in the last vote
	ownVolumes bool // the ranks' checkpoint folders differ
	votes      [3]uint8
}

// leaveGrace is how long a leaving rank waits for an epoch in which to say so.
const leaveGrace = 2 * time.Second

func (w *world) Reform(ctx context.Context, p membership.Progress) error {
	w.othersStay = false
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(w.leave, func() {
		w.Pause(ctx, leaveGrace)
		cancel(ErrLeft)
	})()
	next, err := backendOf(w.comm).Reform(ctx, p)
	switch {
	case err == nil:
		w.comm = (*client.Comm)(backend.NewHandle(next))
		w.log.Info("the job goes on", "epoch", next.Epoch(), "rank", next.Rank(), "size", next.Size())
	case errors.Is(context.Cause(ctx), ErrLeft):
		return fault.New(ErrLeft, "this rank was asked to stop, and did so while it waited for an epoch")
	case errors.Is(err, client.ErrEvicted):
		w.log.Warn("this rank was evicted", "error", err)
	}
	return err
}

func (w *world) Verdict() membership.Verdict { return backendOf(w.comm).Verdict() }
func (w *world) Rank() int                   { return w.comm.Rank() }
func (w *world) Failed() bool                { return backendOf(w.comm).Err() != nil }
func (w *world) Abort(reason string)         { backendOf(w.comm).Abort(client.ErrAborted, reason) }
func (w *world) Checkpoint() (int64, error)  { return w.saver.newest() }
func (w *world) Restore(step int64) error    { return w.saver.restore(step) }

func (w *world) Finish(ctx context.Context, p membership.Progress) error {
	return backendOf(w.comm).Finish(ctx, p)
}

func (w *world) Ballot() commit.Ballot {
	leaving := w.leave.Err() != nil
	return commit.Ballot{Wanted: backendOf(w.comm).Wanted(), Leaving: leaving, Staying: !leaving}
}

var voteLabel = client.WithLabel("elastic commit")

func (w *world) Vote(ctx context.Context, b commit.Ballot) (commit.Ballot, error) {
	v := w.votes[:]
	for i, flag := range [...]bool{b.Wanted, b.Leaving, b.Staying} {
		if v[i] = 0; flag {
			v[i] = 1
		}
	}
	err := client.Allreduce(ctx, w.comm, v, v, client.BitOr, voteLabel)
	all := commit.Ballot{Wanted: v[0] != 0, Leaving: v[1] != 0, Staying: v[2] != 0}
	if w.othersStay = all.Staying; err == nil {
		backendOf(w.comm).Committed()
	}
	return all, err
}

func (w *world) Exchange(ctx context.Context, own commit.Offer) ([]commit.Offer, error) {
	own.Directory = w.saver.directory()
	offers := make([]commit.Offer, w.comm.Size())
	if err := client.Allgather(ctx, w.comm, []commit.Offer{own}, offers, client.WithLabel("elastic start")); err != nil {
		return nil, err
	}
	w.saver.writer = own.Directory != 0 &&
		w.Rank() == slices.IndexFunc(offers, func(o commit.Offer) bool { return o.Directory == own.Directory })
	w.ownVolumes = slices.ContainsFunc(offers, func(o commit.Offer) bool { return o.Directory != own.Directory })
	return offers, nil
}

func (w *world) Ready(ctx context.Context) error {
	backendOf(w.comm).Hold(membership.Holding{OwnVolumes: w.ownVolumes})
	for _, f := range w.onReform {
		if err := f(ctx, w.comm); err != nil {
			return err
		}
	}
	return nil
}

func (w *world) Pause(ctx context.Context, d time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	<-ctx.Done()
}

func backendOf(c *client.Comm) backend.Comm { return (*backend.Handle)(c).Comm() }
