package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/ddp"
	"github.com/rankmesh/rankmesh/client/elastic"
)

const (
	roundsFormat = 3 // of the state, which has the outer optimiser's too
	// innerShare scales a rank's own learning rate: its batches are smaller, and
	// the outer optimiser lengthens its steps up to sevenfold.
	innerShare = 0.3
)

// rounds is training under --local-steps. Each rank takes that many batches by
// itself, the ranks average how their weights have changed, and that is one
// committed step.
type rounds struct {
	*trainer
	outer     *ddp.LocalSteps[float32]
	roundLoss float32 // the mean over the round's samples
}

func newRounds(t *trainer) (*rounds, error) {
	var weights [][]float32
	for _, layer := range t.model.layers {
		weights = append(weights, layer.Data)
	}
	outer, err := ddp.NewLocalSteps(weights, ddp.WithBFloat16(t.bf16), ddp.WithInt8(t.int8))
	return &rounds{trainer: t, outer: outer}, err
}

// batches returns the length of the next round.
func (r *rounds) batches() int { return int(min(r.localSteps, r.steps-r.sampler.Step())) }

// compute leaves the mean change in r.outer, and the state as it was.
func (r *rounds) compute(ctx context.Context, step elastic.Step) error {
	world := step.Comm
	var sums [2]float32 // of the samples' losses, and of the samples
	err := r.outer.Round(ctx, world, 1, func() error {
		// Momentum differs between ranks within a round, so none is kept beyond it.
		defer r.model.stop()
		for i := 0; i < r.batches() && ctx.Err() == nil; i++ {
			time.Sleep(r.delay)
			for _, shard := range r.sampler.DealAhead(world, i) {
				loss, n := r.model.backward(&r.trainSet, shard.Samples, r.grad, func(int) {}), float32(len(shard.Samples))
				sums[0], sums[1] = sums[0]+loss*n, sums[1]+n
				r.model.update(r.grad, innerShare*r.rate(r.sampler.Step()+int64(i)))
			}
		}
		return ctx.Err() // ends if a rank is lost, and the round then starts again without it
	})
	if err != nil {
		return err
	}
	err = client.Allreduce(ctx, world, sums[:], sums[:], client.Sum)
	r.roundLoss = sums[0] / sums[1]
	return err
}

func (r *rounds) apply(world *client.Comm) record {
	r.outer.Apply()
	return r.advance(world, r.batches(), r.roundLoss)
}

// Save implements elastic.State.
func (r *rounds) Save(w io.Writer) error {
	if err := r.state.Save(w); err != nil {
		return err
	}
	if err := binary.Write(w, binary.LittleEndian, r.localSteps); err != nil {
		return err
	}
	return r.outer.Save(w)
}

// Load implements elastic.State.
func (r *rounds) Load(from io.Reader) error {
	if err := r.state.Load(from); err != nil {
		return err
	}
	var length int64
	if err := binary.Read(from, binary.LittleEndian, &length); err != nil {
		return err
	}
	if length != r.localSteps {
		return fmt.Errorf("the job was started with --local-steps %d, and this process with %d", length, r.localSteps)
	}
	return r.outer.Load(from)
}
