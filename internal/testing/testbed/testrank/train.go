//go:build linux

package main

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"runtime"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const (
	samples     = 16 << 10 // in a step; the ranks share them out
	computeTime = 10 * time.Millisecond
)

// A model is a state whose right value is known after any number of steps:
// step k, from 1, adds k to every weight.
type model struct {
	Steps    int64
	Weights  []int64
	History  uint64 // a hash of the epochs that computed the steps
	Finished bool
}

func (m *model) Save(w io.Writer) error { return gob.NewEncoder(w).Encode(m) }

func (m *model) Load(r io.Reader) error {
	*m = model{}
	return gob.NewDecoder(r).Decode(m)
}

// A gradient has an element per sample, and then these.
const (
	epochSlot = samples + iota
	finishSlot
	gradientLength
)

func (m *model) update(gradient []int64) error {
	m.Steps++
	for i := range m.Weights {
		if m.Weights[i] += gradient[i]; m.Weights[i] != m.Steps*(m.Steps+1)/2 {
			return fmt.Errorf("weight %d is %d after %d steps", i, m.Weights[i], m.Steps)
		}
	}
	m.History = (m.History ^ uint64(gradient[epochSlot])) * 1099511628211 // FNV-1a
	m.Finished = gradient[finishSlot] > 0
	return nil
}

func (r *rank) train(ctx context.Context) error {
	m := &model{Weights: make([]int64, samples)}
	g, err := elastic.New(ctx, r.world, m, elastic.OnReform(func(_ context.Context, world *client.Comm) error {
		r.world = world
		return nil
	}))
	if err != nil {
		return err
	}
	defer g.Close()
	gradient, finish := make([]int64, gradientLength), false
	compute := func(ctx context.Context, s elastic.Step) error {
		time.Sleep(computeTime)
		clear(gradient)
		for i := s.Comm.Rank(); i < samples; i += s.Comm.Size() {
			gradient[i] = s.Number + 1
		}
		if s.Comm.Rank() == 0 {
			gradient[epochSlot] = s.Comm.Epoch()
		}
		if finish {
			gradient[finishSlot] = 1
		}
		return client.Allreduce(ctx, s.Comm, gradient, gradient, client.Sum)
	}
	apply := func() error {
		if err := m.update(gradient); err != nil {
			return err
		}
		r.report(testbed.Event{What: testbed.Applied, Step: m.Steps, History: m.History})
		return nil
	}
	for !m.Finished {
		select {
		case command := <-r.commands:
			finish = finish || command == "finish"
			if command == "usage" {
				r.reportUsage()
			}
		default:
		}
		if err := g.Step(ctx, compute, apply); err != nil {
			return err
		}
	}
	return g.Finish(ctx)
}

func (r *rank) reportUsage() {
	runtime.GC()
	runtime.GC() // the second empties sync.Pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	r.report(testbed.Event{What: testbed.Usage, Goroutines: runtime.NumGoroutine(), HeapBytes: int(stats.HeapAlloc)})
}
