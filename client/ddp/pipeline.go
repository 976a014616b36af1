package ddp

import (
	"context"
	"errors"
	"fmt"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/backend"
)

// A method is one way to add gradients up.
type method interface {
	// begin forgets the micro-batches of earlier calls.
	begin(c *client.Comm)
	// accumulate sets share times the gradients aside.
	accumulate(share float64)
	// stages returns what each bucket goes through. The first stage adds share
	// times the gradients to what was set aside; the last leaves the mean.
	stages(x *call, share float64) []stage
	// check returns an error if the completed mean cannot be used.
	check() error
}

// A stage works on the bucket of the given number. It may start a collective,
// which completes before the bucket's next stage.
type stage func(number int, bucket span) *client.Request

// A call is what the collectives of one reduction share.
type call struct {
	ctx   context.Context
	comm  *client.Comm
	label client.Option
}

var errInterrupted = errors.New("ddp: the backward pass panicked or ended its goroutine")

func (r *Reducer[T]) reduce(x *call, local float64, weights []float64, backward func(int, func(int)) error) error {
	// The total is on its way during the first backward pass.
	total := []float64{local}
	weighing := client.IAllreduce(x.ctx, x.comm, total, total, client.Sum, x.label)
	if done, err := weighing.Test(); done && err != nil {
		return err
	}
	shareOf := func(weight float64) (float64, error) {
		if err := weighing.Wait(); err != nil || weight == 0 {
			return 0, err
		}
		return weight / total[0], nil
	}
	compute := func(micro int, progress *readiness) error {
		clear(r.grads)
		// Peers await buckets that will not come if the pass fails, however it does.
		err := errInterrupted
		defer func() {
			if err != nil {
				(*backend.Handle)(x.comm).Comm().Abort(client.ErrAborted, fmt.Sprintf("its backward pass failed: %q", err))
			}
		}()
		if err = backward(micro, progress.mark); err == nil {
			err = progress.misuse()
		}
		return err
	}

	r.method.begin(x.comm)
	last, lastWeight := -1, 0.0
	for micro, weight := range weights {
		if weight > 0 {
			last, lastWeight = micro, weight
		}
	}
	for micro, weight := range weights[:max(last, 0)] {
		if weight == 0 {
			continue
		}
		if err := compute(micro, newReadiness(r.tensors)); err != nil {
			return err
		}
		share, err := shareOf(weight)
		if err != nil {
			return err
		}
		r.method.accumulate(share)
	}

	progress := newReadiness(r.tensors)
	return overlap(progress, func() error {
		if last < 0 {
			clear(r.grads)
			return nil
		}
		return compute(last, progress)
	}, func() error {
		share, err := shareOf(lastWeight)
		if err != nil {
			return err
		}
		if err := pump(r.buckets, r.method.stages(x, share), progress); err != nil {
			return err
		}
		return r.method.check()
	})
}

// overlap runs communicate beside compute, and outlasts both, even in a panic.
// An error of compute is the cause of any other, so it comes first.
func overlap(progress *readiness, compute, communicate func() error) (err error) {
	communicated := make(chan error, 1)
	go func() { communicated <- communicate() }()
	computed := false
	defer func() {
		progress.end(computed)
		if other := <-communicated; err == nil {
			err = other
		}
	}()
	err = compute()
	computed = err == nil
	return err
}

// pump takes the buckets through the stages. Stage s of bucket b has its turn
// at tick b+s, so all ranks start their collectives in one order, and the next
// collective is already queued while a stage computes.
func pump(buckets []span, stages []stage, progress *readiness) error {
	requests := make([]*client.Request, len(buckets))
	defer func() {
		for _, request := range requests {
			if request != nil {
				_ = request.Wait() // after the first error, only to get the buffers back
			}
		}
	}()
	for tick := range len(buckets) + len(stages) - 1 {
		if tick < len(buckets) && !progress.await(buckets[tick].hi) {
			return errInterrupted
		}
		for s, run := range stages {
			b := tick - s
			if b < 0 || b >= len(buckets) {
				continue
			}
			if requests[b] != nil {
				if err := requests[b].Wait(); err != nil {
					return err
				}
			}
			requests[b] = run(b, buckets[b])
		}
	}
	return nil
}
