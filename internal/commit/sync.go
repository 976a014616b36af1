package commit

import (
	"context"
	"errors"
	"slices"

	"github.com/rankmesh/rankmesh/internal/fault"
)

// What [World.Checkpoint] returns in place of a step.
const (
	NoCheckpoint       = -1
	DamagedCheckpoints = -2
)

// An Offer is what a rank brings to a new epoch. It holds no pointers, so
// that it can be sent as it is.
type Offer struct {
	Applied    int64
	Checkpoint int64
	// Directory is equal on ranks that share their checkpoints, and 0 without any.
	Directory      uint64
	HasState, Used bool
	_              [6]byte
}

// ErrLoading marks an error of [World.Copy] or [World.Restore] after which the
// state may be half changed.
var ErrLoading = errors.New("loading the state")

// sync gives every rank the job's state, and reports whether that had to come
// from a checkpoint.
func (m *Machine) sync(ctx context.Context) (restored bool, err error) {
	verdict := m.world.Verdict()
	own := Offer{Applied: m.applied, Checkpoint: NoCheckpoint, HasState: m.hasState, Used: m.used}
	if verdict.Holders == 0 {
		if own.Checkpoint, err = m.world.Checkpoint(); err != nil {
			return false, err
		}
	}
	offers, err := m.world.Exchange(ctx, own)
	if err != nil {
		return false, err
	}
	from, err := chooseSource(offers, verdict.Applied)
	if err != nil {
		m.phase = stopped // every rank finds the same, unless an abort gets there first
		return false, err
	}
	if m.world.Rank() == from.donor && !m.hasState {
		if from.checkpoint {
			err = m.world.Restore(from.step)
		}
		if err = m.loaded(from.step, err); err != nil {
			return false, err
		}
	}
	if from.copy {
		receive := !m.hasState
		if err = m.world.Copy(ctx, from.donor, receive); receive {
			err = m.loaded(from.step, err)
		}
		if err != nil {
			return false, err
		}
	}
	if err := m.world.Ready(ctx); err != nil {
		return false, err
	}
	m.phase = running
	return from.checkpoint, nil
}

// loaded notes the outcome of loading the state of a step.
func (m *Machine) loaded(step int64, err error) error {
	if err == nil {
		m.hasState, m.applied, m.used = true, step, step > 0
	} else if errors.Is(err, ErrLoading) {
		m.used = true
	}
	return err
}

// A source is where an epoch's state comes from.
type source struct {
	donor      int
	step       int64
	checkpoint bool // the donor must first restore it
	copy       bool // some other rank lacks it
}

// chooseSource prefers a holder, then the newest checkpoint, then rank 0's
// initial state if the job has not begun. All ranks reach the same choice.
func chooseSource(offers []Offer, recorded int64) (source, error) {
	if i := slices.IndexFunc(offers, func(o Offer) bool { return o.HasState }); i >= 0 {
		s := source{donor: i, step: offers[i].Applied}
		for rank, o := range offers {
			if o.HasState && o.Applied != s.step {
				return s, fault.New(fault.ErrMismatch, "rank %d has applied %d steps but rank %d has applied %d", i, s.step, rank, o.Applied)
			}
			s.copy = s.copy || !o.HasState
		}
		return s, nil
	}
	s := source{copy: len(offers) > 1}
	for rank, o := range offers {
		if o.Checkpoint > s.step || o.Checkpoint == s.step && !s.checkpoint {
			s.donor, s.step, s.checkpoint = rank, o.Checkpoint, true
		}
	}
	if s.checkpoint {
		return s, nil
	}
	for rank, o := range offers {
		if o.Checkpoint == DamagedCheckpoints {
			return s, fault.New(ErrStateLost, "every checkpoint of rank %d is damaged, and its log names them: put back a sound one, or move them away to start afresh", rank)
		}
	}
	if recorded > 0 || slices.ContainsFunc(offers, func(o Offer) bool { return o.Used }) {
		return s, fault.New(ErrStateLost, "every rank that held it is gone, and there is no checkpoint: restart all ranks, with RANKMESH_CHECKPOINT_DIR set to survive this")
	}
	return s, nil
}
