// Package commit is the protocol by which a step is applied by all surviving
// ranks or by none. It does no I/O of its own, so a simulation can run it.
//
// A rank that has computed a step holds it. It applies the step once a vote
// shows that every rank holds it. If the vote fails, the rank stops, reports
// what it holds, and does as the next epoch's verdict says: the step commits
// if every holder of state holds or has applied it.
package commit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/membership"
)

// Errors that package elastic documents.
var (
	ErrLeft      = errors.New("left the job")
	ErrStateLost = errors.New("the job's state is lost")
)

// A Ballot is a rank's vote. The outcome has each flag that any rank set.
type Ballot struct{ Wanted, Leaving, Staying bool }

// A World is one rank's view of the current epoch, and its own state.
type World interface {
	// Reform moves to the next epoch.
	Reform(ctx context.Context, p membership.Progress) error
	Verdict() membership.Verdict
	Rank() int
	// Failed reports whether the epoch is known to have failed.
	Failed() bool
	Abort(reason string)
	Finish(ctx context.Context, p membership.Progress) error
	// Ballot returns this rank's vote, and Vote the outcome. A vote succeeds
	// only if every rank has cast it.
	Ballot() Ballot
	Vote(ctx context.Context, b Ballot) (Ballot, error)

	// Exchange returns all ranks' offers.
	Exchange(ctx context.Context, o Offer) ([]Offer, error)
	// Checkpoint returns the step of the newest sound checkpoint, or
	// NoCheckpoint or DamagedCheckpoints. Restore loads it.
	Checkpoint() (int64, error)
	Restore(step int64) error
	// Copy passes the donor's state to all ranks. Those that receive load it.
	Copy(ctx context.Context, donor int, receive bool) error
	// Ready is called when all ranks of an epoch have the state.
	Ready(ctx context.Context) error
	Pause(ctx context.Context, d time.Duration)
}

type phase int

const (
	unsynced phase = iota // in a new epoch, whose ranks have not compared states
	running
	stopped // the epoch is over for this rank
	leaving
)

// A Machine is one rank's part in the protocol.
type Machine struct {
	world    World
	phase    phase
	hasState bool
	applied  int64
	// used says that the state is no longer the initial one, valid or not.
	used bool
	// held applies the step that is computed but not yet decided.
	held func() error
}

// New returns a rank that holds no state.
func New(w World) *Machine { return &Machine{world: w} }

// Progress returns what the rank has applied and holds.
func (m *Machine) Progress() membership.Progress {
	return membership.Progress{HasState: m.hasState, Applied: m.applied, Held: m.held != nil}
}

// Start returns once the rank holds the job's state.
func (m *Machine) Start(ctx context.Context) error {
	return m.persist(ctx, func() (bool, error) {
		_, err := m.prepare(ctx)
		return m.phase == running, err
	})
}

// Step commits one step. It also returns nil, without one, if all ranks had
// to go back to a checkpoint.
func (m *Machine) Step(ctx context.Context, compute, apply func() error) error {
	return m.persist(ctx, func() (bool, error) {
		if moved, err := m.prepare(ctx); moved || err != nil || m.phase != running {
			return moved, err
		}
		if err := compute(); err != nil {
			return false, err
		}
		if m.world.Failed() {
			// compute may have ignored an error, so its result cannot be trusted.
			return false, fault.New(fault.ErrPeerLost, "the epoch failed during step %d", m.applied+1)
		}
		m.held = apply
		own := m.world.Ballot()
		all, err := m.world.Vote(ctx, own)
		if err != nil {
			return false, err
		}
		switch {
		// If everybody wants to go while a newcomer waits, it gets the state first.
		case own.Leaving && (all.Staying || !all.Wanted):
			m.phase = leaving
		case all.Wanted || all.Leaving:
			m.phase = stopped
		}
		return true, m.apply()
	})
}

// A fatal error is never retried, whatever it wraps.
type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }

// Limits on the failures of one step. A lost rank is no fault of the step,
// but a rank that keeps aborting it will not do better next time.
const (
	maxAborts   = 10
	maxFailures = 100
)

// abortDelay lets the others finish a collective that this rank has finished.
// An error that all ranks find in its result, such as a loss that is NaN, then
// reaches each as its own, and not as an abort that is worth another attempt.
const abortDelay = 200 * time.Millisecond

// persist repeats attempt, in a new epoch after each failure of another rank.
func (m *Machine) persist(ctx context.Context, attempt func() (done bool, err error)) error {
	aborts, failures := 0, 0
	for {
		if m.phase == leaving {
			return fault.New(ErrLeft, "this rank was asked to stop, and did so after step %d", m.applied)
		}
		done, err := attempt()
		if err == nil {
			if done {
				return nil
			}
			continue
		}
		if m.phase != stopped {
			if !m.world.Failed() {
				m.world.Pause(ctx, abortDelay)
			}
			m.world.Abort(err.Error())
			m.phase = stopped
		}
		if fatal, is := errors.AsType[fatalError](err); is {
			return fatal.error
		}
		aborted := errors.Is(err, fault.ErrAborted)
		if ctx.Err() != nil || !aborted && !errors.Is(err, fault.ErrPeerLost) && !errors.Is(err, fault.ErrEvicted) {
			return err
		}
		if failures++; aborted {
			aborts++
		}
		if aborts >= maxAborts || failures >= maxFailures {
			return fmt.Errorf("rankmesh: giving up on step %d after %d failed attempts; the last: %w", m.applied+1, failures, err)
		}
		if failures > 3 {
			m.world.Pause(ctx, min(time.Duration(failures)*20*time.Millisecond, time.Second))
		}
	}
}

// prepare brings the rank closer to a running epoch, and reports whether that
// alone moved the job's state.
func (m *Machine) prepare(ctx context.Context) (moved bool, err error) {
	if m.phase == stopped {
		// The rest waits for the next step, of which there may be none.
		if moved, err = m.reform(ctx); err != nil {
			return false, fatalError{err}
		} else if moved {
			return true, nil
		}
	}
	if m.phase == unsynced {
		return m.sync(ctx)
	}
	return false, nil
}

// reform enters the next epoch, and reports whether its verdict committed
// the held step.
func (m *Machine) reform(ctx context.Context) (bool, error) {
	err := m.world.Reform(ctx, m.Progress())
	if errors.Is(err, fault.ErrEvicted) {
		m.hasState, m.held = false, nil
		err = m.world.Reform(ctx, m.Progress())
	}
	if errors.Is(err, membership.ErrFinished) && m.held != nil {
		// A rank that saw the last vote succeed has finished, and its count
		// is the verdict.
		if err = m.world.Finish(ctx, membership.Progress{HasState: true, Applied: m.applied + 1}); err == nil {
			return true, m.apply()
		}
	}
	if err != nil {
		return false, err
	}
	m.phase = unsynced
	v := m.world.Verdict()
	if v.HasState && m.held != nil && v.Applied == m.applied+1 {
		return true, m.apply()
	}
	m.hasState, m.held = m.hasState && v.HasState && v.Applied == m.applied, nil
	return false, nil
}

func (m *Machine) apply() error {
	apply := m.held
	m.held, m.used = nil, true
	if err := apply(); err != nil {
		m.hasState = false // it may be half changed
		return fatalError{fmt.Errorf("rankmesh: applying step %d: %w", m.applied+1, err)}
	}
	m.applied++
	return nil
}

// Finish records that the job is complete.
func (m *Machine) Finish(ctx context.Context) error {
	if !m.hasState || m.held != nil {
		return fault.Invalid("Finish follows a Step that failed, so this rank does not know the job's last step: call Step again, or Close")
	}
	err := m.world.Finish(ctx, m.Progress())
	if errors.Is(err, fault.ErrEvicted) {
		return nil // its steps are all committed, and the members will record that
	}
	return err
}
