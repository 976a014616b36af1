package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/ddp"
	"github.com/rankmesh/rankmesh/client/elastic"
)

// The ways to reduce.
const (
	none         = ""
	plain        = "float32"
	bfloat16     = "bfloat16"
	reproducible = "reproducible"
)

// A trial is one kind of step.
type trial struct {
	mode   string
	pass   time.Duration // of the backward pass
	commit bool
}

type bench struct {
	tensors  []tensor
	work     float64 // of all tensors
	reducers map[string]*ddp.Reducer[float32]
	comm     *client.Comm
	group    *elastic.Group
}

func newBench() (*bench, error) {
	b := &bench{tensors: resnet50(), reducers: map[string]*ddp.Reducer[float32]{}}
	var sizes []int
	for _, t := range b.tensors {
		sizes, b.work = append(sizes, t.size), b.work+t.work
	}
	var buckets ddp.Option
	if *bucket != 0 {
		buckets = ddp.WithBucketSize(*bucket)
	}
	for _, mode := range modes() {
		r, err := ddp.New[float32](sizes, buckets, ddp.WithBFloat16(mode == bfloat16), ddp.WithReproducible(mode == reproducible))
		if err != nil {
			return nil, err
		}
		b.reducers[mode] = r
	}
	return b, nil
}

// pattern is repeated through each tensor, times a factor that differs by rank.
func pattern(factor float64) []float32 {
	values := make([]float32, 4099)
	for i := range values {
		values[i] = float32(factor * math.Sin(float64(i)))
	}
	return values
}

// backward gives each tensor the share of the pass that it has of the arithmetic.
func (b *bench) backward(r *ddp.Reducer[float32], values []float32, pass time.Duration, ready func(int)) {
	start, done := time.Now(), 0.0
	for i, t := range slices.Backward(b.tensors) {
		for part := range slices.Chunk(r.Grad(i), len(values)) {
			copy(part, values)
		}
		done += t.work / b.work
		time.Sleep(time.Until(start.Add(time.Duration(done * float64(pass)))))
		ready(i)
	}
}

// time returns the seconds that the slowest rank takes for one step.
func (b *bench) time(ctx context.Context, t trial) (float64, error) {
	r, values := b.reducers[t.mode], pattern(float64(b.comm.Rank()+1))
	compute := func(ctx context.Context, _ elastic.Step) error {
		if t.mode == none {
			b.backward(b.reducers[plain], values, t.pass, func(int) {})
			return nil
		}
		return r.Reduce(ctx, b.comm, 1, func(ready func(int)) error {
			b.backward(r, values, t.pass, ready)
			return nil
		})
	}
	err := client.Barrier(ctx, b.comm)
	if err != nil {
		return 0, err
	}
	start := time.Now()
	if t.commit {
		err = b.group.Step(ctx, compute, func() error { return nil })
	} else {
		err = compute(ctx, elastic.Step{})
	}
	seconds := []float64{time.Since(start).Seconds()}
	if err == nil {
		err = client.Allreduce(ctx, b.comm, seconds, seconds, client.Max)
	}
	if err == nil && t.mode != none {
		err = b.verify(t.mode)
	}
	return seconds[0], err
}

func (b *bench) verify(mode string) error {
	factor := float64(b.comm.Size()+1) / 2
	want, tolerance := pattern(factor), factor*1e-6
	if mode == bfloat16 {
		tolerance = factor / 64
	}
	for i := range b.tensors {
		for part := range slices.Chunk(b.reducers[mode].Grad(i), len(want)) {
			for j, got := range part {
				if !(math.Abs(float64(got-want[j])) <= tolerance) {
					return fmt.Errorf("%s gave %v in tensor %d, where the mean is %v", mode, got, i, want[j])
				}
			}
		}
	}
	return nil
}
