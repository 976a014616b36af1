// Command gomlx trains a GoMLX model on ranks that may come and go. It uses the
// pure-Go backend, so it needs nothing but Go.
//
//	go run ./cmd/rankmesh run -n 3 -- go run -C examples/gomlx .
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/ddp"
	"github.com/rankmesh/rankmesh/client/elastic"
)

const seed = 1

func main() {
	steps := flag.Int64("steps", 400, "number of steps")
	reproducible := flag.Bool("reproducible", false, "end with the same model, bit for bit, whichever ranks take part")
	flag.Parse()
	if *steps < 1 || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "gomlx: --steps must be at least 1, and there are no other arguments; --help lists the flags")
		os.Exit(2)
	}
	err := run(context.Background(), *steps, *reproducible)
	if errors.Is(err, elastic.ErrLeft) {
		fmt.Println("left the job")
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "gomlx:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, steps int64, reproducible bool) error {
	t, err := newTrainer(reproducible)
	if err != nil {
		return err
	}
	comm, err := client.Join(ctx, client.Config{})
	if err == nil {
		err = t.train(ctx, comm, steps, os.Stdout)
	}
	if errors.Is(err, elastic.ErrFinished) {
		fmt.Println("the job has already finished")
	} else if err != nil {
		return err
	}
	return elastic.Idle(ctx)
}

// A trainer is the job's state, and the reducer that holds a step's gradients.
type trainer struct {
	sampler *ddp.Sampler
	model   *model
	reducer *ddp.Reducer[float32]
}

func newTrainer(reproducible bool) (t *trainer, err error) {
	t = &trainer{}
	if t.model, err = newModel(); err != nil {
		return nil, err
	}
	sampling := ddp.SamplerConfig{Samples: trainSamples, Batch: 120, Seed: seed}
	if reproducible {
		sampling.Shards = 4
	}
	if t.sampler, err = ddp.NewSampler(sampling); err != nil {
		return nil, err
	}
	t.reducer, err = ddp.New[float32](t.model.sizes(), ddp.WithReproducible(reproducible))
	return t, err
}

func (t *trainer) Save(w io.Writer) error { return errors.Join(t.sampler.Save(w), t.model.Save(w)) }

func (t *trainer) Load(r io.Reader) error {
	if err := t.sampler.Load(r); err != nil {
		return err
	}
	return t.model.Load(r)
}

func (t *trainer) train(ctx context.Context, comm *client.Comm, steps int64, out io.Writer) error {
	group, err := elastic.New(ctx, comm, t)
	if err != nil {
		return err
	}
	defer group.Close()
	for group.Committed() < steps {
		if err := group.Step(ctx, t.compute, t.apply); err != nil {
			return err
		}
		if step := group.Committed(); step%50 == 0 {
			fmt.Fprintf(out, "step=%d loss=%.4f ranks=%d\n", step, t.reducer.Grad(len(t.model.trainable))[0], group.Size())
		}
	}
	if err := group.Finish(ctx); err != nil {
		return err
	}
	return t.report(out)
}

func (t *trainer) compute(ctx context.Context, step elastic.Step) error {
	shards := t.sampler.Deal(step.Comm)
	// One graph yields all gradients at once, so there is nothing to mark ready early.
	return t.reducer.Accumulate(ctx, step.Comm, ddp.Weights(shards), func(i int, _ func(int)) error {
		return t.model.backward(shards[i].Samples, t.reducer.Grad)
	})
}

func (t *trainer) apply() error {
	t.sampler.Advance()
	return t.model.update(t.reducer.Grad)
}

func (t *trainer) report(out io.Writer) error {
	heldOut := make([]int, testSamples)
	for i := range heldOut {
		heldOut[i] = trainSamples + i
	}
	accuracy, err := t.model.accuracy(heldOut)
	hash := sha256.New()
	if err := errors.Join(err, t.model.Save(hash)); err != nil {
		return err
	}
	fmt.Fprintf(out, "accuracy=%.4f model=%x\n", accuracy, hash.Sum(nil))
	return nil
}
