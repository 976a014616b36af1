package ddp

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"sync/atomic"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// LocalSteps trains in rounds, for links that are too slow to average every
// batch's gradient. In a round each rank takes many steps by itself. An outer
// optimizer then takes the mean change of the weights for a gradient, as in
// DiLoCo (Douillard et al., 2023).
//
// Under package elastic a round is one step: call [LocalSteps.Round] in compute
// and [LocalSteps.Apply] in apply, and make the LocalSteps a part of the State,
// beside the weights. The state of a rank's own optimizer differs from rank to
// rank, so it stays out of the State.
type LocalSteps[T Float] struct {
	weights        [][]T
	changes        *Reducer[T]
	rate, momentum T
	// These are laid out like the changes.
	start, velocity []T
	state           elastic.State // of velocity
	averaged        bool          // the changes hold a mean that is not yet applied
	busy            atomic.Bool
}

// NewLocalSteps returns the LocalSteps of a model's weights, which must stay in
// that memory. Ranks that differ in sizes or options get [client.ErrMismatch]
// from their first round. It holds three more copies of the weights.
func NewLocalSteps[T Float](weights [][]T, opts ...Option) (*LocalSteps[T], error) {
	s, err := resolve(opts)
	if err != nil {
		return nil, err
	}
	sizes := make([]int, len(weights))
	for i, tensor := range weights {
		sizes[i] = len(tensor)
	}
	changes, err := newReducer[T](sizes, s, fmt.Sprintf("round at rate %v and momentum %v", s.outerRate, s.outerMomentum))
	if err != nil {
		return nil, err
	}
	l := &LocalSteps[T]{
		weights: slices.Clone(weights), changes: changes, rate: T(s.outerRate), momentum: T(s.outerMomentum),
		start: make([]T, len(changes.grads)), velocity: make([]T, len(changes.grads)),
	}
	l.state, err = elastic.Tensors(elastic.NewTensor("outer momentum", l.velocity))
	return l, err
}

var errZeroLocalSteps = fault.Invalid("ddp: the LocalSteps is zero; use one from NewLocalSteps")

// Round calls train, which takes this rank's steps on the weights, and averages
// the change over c's ranks. However it ends, it puts the weights back as they
// were, so a round may rerun. train should return ctx.Err() between its steps:
// under package elastic, that ends a round as soon as it is in vain.
//
// share is this rank's weight in the mean, such as the samples in each of its
// batches. If it is 0, train is not called.
//
// If any rank ends with weights that are not finite, all get [ErrNotFinite], and
// Apply does nothing. Other errors are those of [Reducer.Reduce].
func (l *LocalSteps[T]) Round(ctx context.Context, c *client.Comm, share float64, train func() error) error {
	switch {
	case l.changes == nil:
		return errZeroLocalSteps
	case train == nil:
		return fault.Invalid("ddp: train is nil; pass the function that takes this rank's steps")
	case !l.busy.CompareAndSwap(false, true):
		return fault.Invalid("ddp: the LocalSteps is in use by another round")
	}
	defer l.busy.Store(false)
	l.averaged = false
	if err := l.changes.Reduce(ctx, c, share, func(func(int)) error { return l.measure(train) }); err != nil {
		return err
	}
	for i, change := range l.changes.grads {
		if x := float64(change); math.IsNaN(x) || math.IsInf(x, 0) {
			return fmt.Errorf("ddp: %w: the round changed tensor %d by %v; lower the learning rate", ErrNotFinite, tensorAt(l.changes.tensors, i), x)
		}
	}
	l.averaged = true
	return nil
}

// measure leaves in the changes by how much train has lowered each weight, and undoes that.
func (l *LocalSteps[T]) measure(train func() error) error {
	for i, tensor := range l.weights {
		copy(cut(l.start, l.changes.tensors[i]), tensor)
	}
	defer func() {
		for i, tensor := range l.weights {
			change := l.changes.Grad(i)
			for j, was := range cut(l.start, l.changes.tensors[i]) {
				change[j], tensor[j] = was-tensor[j], was
			}
		}
	}()
	return train()
}

// Apply moves the weights by the outer optimizer, to the same bits on all ranks.
// It does nothing unless the last Round succeeded and has not been applied.
func (l *LocalSteps[T]) Apply() {
	if !l.averaged {
		return
	}
	l.averaged = false
	for i, tensor := range l.weights {
		velocity := cut(l.velocity, l.changes.tensors[i])
		//nolint:unconvert // the conversions keep some processors from fusing the products and sums
		for j, change := range l.changes.Grad(i) {
			velocity[j] = T(l.momentum*velocity[j]) + change
			tensor[j] -= T(l.rate * (T(l.momentum*velocity[j]) + change))
		}
	}
}

// Save writes the outer optimizer's momentum, but not the weights.
func (l *LocalSteps[T]) Save(w io.Writer) error {
	if l.state == nil {
		return errZeroLocalSteps
	}
	return l.state.Save(w)
}

// Load reads what Save wrote and not a byte more.
func (l *LocalSteps[T]) Load(r io.Reader) error {
	if l.state == nil {
		return errZeroLocalSteps
	}
	return l.state.Load(r)
}
