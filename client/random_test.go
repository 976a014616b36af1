package client_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
	"github.com/rankmesh/rankmesh/internal/testing/conformance"
)

// A program is the calls of one communicator.
type program struct {
	members []int // world ranks
	calls   []randomCall
}

type randomCall struct {
	shape
	algebra  string
	blocking uint8 // a bit for each rank, since ranks may differ in this
	trial    trial
}

func (c randomCall) GoString() string { return fmt.Sprintf("%v %s %+v", c.kind, c.algebra, c.shape) }

func drawCall(ranks, maxCount int) *rapid.Generator[randomCall] {
	return rapid.Custom(func(t *rapid.T) randomCall {
		c := randomCall{
			shape: shape{
				kind: rapid.SampledFrom(allKinds()).Draw(t, "kind"), ranks: ranks,
				root: rapid.IntRange(0, ranks-1).Draw(t, "root"), count: rapid.IntRange(0, maxCount).Draw(t, "count"),
				inPlace: rapid.Bool().Draw(t, "in place"), seed: rapid.Uint64().Draw(t, "seed"),
			},
			algebra:  rapid.SampledFrom([]string{"sums", "xors", "compositions"}).Draw(t, "algebra"),
			blocking: rapid.Uint8().Draw(t, "blocking"),
		}
		c.algorithm = rapid.SampledFrom(conformance.Algorithms(c.kind, c.algebra == "compositions")).Draw(t, "algorithm")
		c.trial = map[string]func(shape) trial{"sums": sums.trial, "xors": xors.trial, "compositions": compositions.trial}[c.algebra](c.shape)
		return c
	})
}

// run makes the calls, and waits for the nonblocking ones last and in reverse.
func (p program) run(ctx context.Context, c *client.Comm) (err error) {
	var checks []func() error
	for _, call := range p.calls {
		checks = append(checks, call.trial.start(ctx, c, call.blocking>>c.Rank()&1 == 1))
	}
	for _, check := range slices.Backward(checks) {
		if failure := check(); failure != nil {
			err = failure
		}
	}
	return err
}

// shrinkable sends a cluster's failures to rapid.
type shrinkable struct {
	testing.TB
	property *rapid.T
}

func (s shrinkable) Errorf(format string, args ...any) { s.property.Errorf(format, args...) }

// Search further with -rapid.seed=0 -rapid.checks=N.
func TestRandomProgramsOnSeveralCommunicatorsEqualASerialReference(t *testing.T) {
	rapid.Check(t, func(property *rapid.T) {
		n := rapid.SampledFrom([]int{3, 5, 2, 4, 7, 6, 8, 1}).Draw(property, "ranks")
		chunk := rapid.SampledFrom([]int{8, 13, 64, 100, 4096}).Draw(property, "chunk")
		nodes := rapid.IntRange(1, n).Draw(property, "nodes")
		everyone := make([]int, n)
		for i := range everyone {
			everyone[i] = i
		}
		programs := make([]program, rapid.IntRange(2, 4).Draw(property, "communicators"))
		for i := range programs {
			members := rapid.Permutation(everyone).Draw(property, "order")[rapid.IntRange(0, n/2).Draw(property, "left out"):]
			programs[i] = program{members, rapid.SliceOfN(drawCall(len(members), 70), 4, 20).Draw(property, "calls")}
		}
		meshtest.Run(shrinkable{t, property}, n, func(ctx context.Context, world *client.Comm) error {
			var running errgroup.Group
			for _, p := range programs {
				key := slices.Index(p.members, world.Rank())
				c, err := world.Split(ctx, min(key, 0), key)
				if c != nil {
					c, err = c.Cart(ctx, []int{c.Size()}, []bool{true})
				}
				if err != nil {
					return err
				}
				if c != nil {
					running.Go(func() error { return p.run(ctx, c) })
				}
			}
			return running.Wait()
		}, meshtest.ChunkSize(chunk), onNodes(nodes))
	})
}
