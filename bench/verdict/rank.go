//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

const (
	rankCommand = "rank"
	stepping    = "stepping" // printed after the first step
)

// The forms of a job.
const (
	formElastic = "elastic"
	formPlain   = "plain"  // collectives alone
	formServed  = "served" // elastic, through a sidecar
)

var forms = []string{formElastic, formPlain, formServed}

type noState struct{}

func (noState) Save(io.Writer) error { return nil }
func (noState) Load(io.Reader) error { return nil }

// runRank takes steps, each a sleep and an allreduce, until one fails.
func runRank(ctx context.Context, args []string) error {
	if len(args) != 3 {
		return errors.New("a rank takes a form, a duration and a number of bytes")
	}
	form := args[0]
	compute, err := time.ParseDuration(args[1])
	gradientBytes, sizeErr := strconv.ParseUint(args[2], 10, 31)
	if err = errors.Join(err, sizeErr); err != nil {
		return err
	}
	var world *client.Comm
	if form == formServed {
		world, err = client.Dial(ctx, "")
	} else {
		world, err = client.Join(ctx, client.Config{})
	}
	if err != nil {
		return err
	}
	gradient, announce := make([]float32, gradientBytes/4), sync.OnceFunc(func() { fmt.Println(stepping) })
	step := func(ctx context.Context, s elastic.Step) error {
		defer announce()
		time.Sleep(compute)
		return client.Allreduce(ctx, s.Comm, gradient, gradient, client.Sum, client.WithLabel("gradients"))
	}
	if form == formPlain {
		for err == nil {
			err = step(ctx, elastic.Step{Comm: world})
		}
		return err
	}
	g, err := elastic.New(ctx, world, noState{})
	for err == nil {
		err = g.Step(ctx, step, func() error { return nil })
	}
	return err
}
