// Package bench times collectives on a communicator, by the method that the
// benchmarks of other libraries in bench/peers share.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/internal/algo"
	"github.com/rankmesh/rankmesh/internal/timing"
)

// A Case is one thing to time.
type Case struct {
	Kind colls.Kind
	// Bytes is the size of a rank's largest buffer: the whole vector of a
	// reduction, or the sum of the blocks (for alltoallv, its mean over ranks).
	Bytes     int
	Algorithm string // empty for the default
}

// A Result is the same on every rank.
type Result struct {
	Case
	Ranks int
	// Used is the algorithm that ran, or where no Observer saw it the one asked for.
	Used string
	// Usec is the time of one call, in microseconds.
	Usec float64
	// AlgBW is size over time, in GB/s. BusBW scales it to the rate of a rank's
	// link under an optimal algorithm, as NVIDIA's nccl-tests does.
	AlgBW, BusBW float64
	// ExtraBytes is the most memory that any rank held beyond its buffers and
	// what it held before the first case, if that was asked for.
	ExtraBytes int
}

// A Runner times cases. All ranks must give it the same cases in the same order.
type Runner struct {
	world, ring *client.Comm
	observer    *Observer
	memory      *memoryMeter
}

// NewRunner prepares to time collectives on world. If memory is true, results
// have ExtraBytes.
func NewRunner(world *client.Comm, observer *Observer, memory bool) (*Runner, error) {
	r := &Runner{world: world, observer: observer}
	if memory {
		var err error
		if r.memory, err = newMemoryMeter(); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// Run checks every element of one call's result, and then times the call.
func (r *Runner) Run(ctx context.Context, c Case) (Result, error) {
	comm, err := r.commFor(ctx, c.Kind)
	if err != nil {
		return Result{}, err
	}
	debug.FreeOSMemory() // the last case's buffers must not be collected on this one's time
	if err := r.memory.reset(); err != nil {
		return Result{}, err
	}
	w := newWorkload(ctx, comm, c)
	if err := w.call(); err != nil {
		return Result{}, err
	}
	growth, err := r.memory.growth()
	if err != nil {
		return Result{}, err
	}
	if err := w.verify(); err != nil {
		return Result{}, fmt.Errorf("%v of %d bytes gave a wrong result on rank %d: %w", c.Kind, c.Bytes, comm.Rank(), err)
	}
	slowest := func(v float64) (float64, error) { return r.largest(ctx, v) }
	seconds, err := timing.Measure(w.call, slowest)
	if err != nil {
		return Result{}, err
	}
	result := Result{Case: c, Ranks: comm.Size(), Used: cmp.Or(r.observer.algorithm, c.Algorithm, algo.Default), Usec: seconds * 1e6}
	result.AlgBW = float64(w.elements*elementSize) / seconds / 1e9
	result.BusBW = result.AlgBW * w.busFactor
	if r.memory == nil {
		return result, nil
	}
	extra, err := r.largest(ctx, float64(max(0, growth-w.allocated*elementSize)))
	result.ExtraBytes = int(extra)
	return result, err
}

// commFor returns the world, or a periodic line of it for a neighbor collective.
func (r *Runner) commFor(ctx context.Context, kind colls.Kind) (*client.Comm, error) {
	switch kind {
	case colls.NeighborAllgather, colls.NeighborAlltoall, colls.NeighborAlltoallv:
	default:
		return r.world, nil
	}
	var err error
	if r.ring == nil {
		r.ring, err = r.world.Cart(ctx, []int{r.world.Size()}, []bool{true})
	}
	return r.ring, err
}

func (r *Runner) largest(ctx context.Context, v float64) (float64, error) {
	buf := []float64{v}
	err := client.Allreduce(ctx, r.world, buf, buf, client.Max, client.WithLabel(controlLabel))
	return buf[0], err
}

// controlLabel marks the calls that the benchmark makes for its own needs.
const controlLabel = "bench"

// An Observer is a hook that notes which algorithm the timed calls used.
type Observer struct{ algorithm string }

func (o *Observer) Begin(ctx context.Context, call client.CallInfo) context.Context {
	if call.Label != controlLabel {
		o.algorithm = call.Algorithm
	}
	return ctx
}

func (*Observer) End(context.Context, client.CallInfo, time.Duration, error) {}
