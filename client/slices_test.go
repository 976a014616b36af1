package client_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

func TestSlicesOfUnknownLengthsArrive(t *testing.T) {
	between := func(from, to int) []int16 { return slices.Repeat([]int16{int16(10*from + to)}, (from+2*to)%4) }
	for _, n := range []int{1, 4} {
		meshtest.Run(t, n, func(ctx context.Context, c *client.Comm) error {
			var send [][]int16
			for to := range n {
				send = append(send, between(c.Rank(), to))
			}
			dealt, dealErr := client.AlltoallSlices(ctx, c, send, client.WithAlgorithm("bruck"), client.WithLabel("deal"))
			gathered, gatherErr := client.AllgatherSlices(ctx, c, send[0])
			text, err := client.BcastBytes(ctx, c, []byte("abcdefgh"[:c.Rank()+2]), n-1)
			if err = errors.Join(dealErr, gatherErr, same(err, text, []byte("abcdefgh"[:n+1])...)); err != nil {
				return err
			}
			for from := range n {
				err = errors.Join(err, same(nil, dealt[from], between(from, c.Rank())...), same(nil, gathered[from], between(from, 0)...))
				dealt[from] = append(dealt[from], -1) // must not reach the next block
			}
			return err
		})
	}
}

func TestAllRanksRefuseAlikeWhenOneLimitIsPassed(t *testing.T) {
	meshtest.Run(t, 3, func(ctx context.Context, c *client.Comm) error {
		calls := func(limit int) []error {
			var option client.Option
			if c.Rank() == 1 {
				option = client.WithMaxBytes(limit)
			}
			return []error{
				second(client.AllgatherSlices(ctx, c, make([]int32, 2), option)),
				second(client.AlltoallSlices(ctx, c, [][]int64{{1, 2}, {3}, nil}, option)),
				second(client.BcastBytes(ctx, c, make([]byte, 24), 0, option)),
			}
		}
		for _, err := range calls(23) {
			checkRefusals(t, refusal{err, "24 bytes"}, refusal{err, "limit is 23"})
		}
		return errors.Join(calls(24)...)
	})
}

func TestSlicesOfDifferentTypesAreAMismatch(t *testing.T) {
	meshtest.Run(t, 2, func(ctx context.Context, c *client.Comm) error {
		if c.Rank() == 0 {
			return failsWith(second(client.AllgatherSlices(ctx, c, make([]int8, 3))), client.ErrMismatch, "int8", "float64")
		}
		return failsWith(second(client.AllgatherSlices(ctx, c, make([]float64, 1))), client.ErrMismatch, "int8", "float64")
	}, quiet)
}

func TestAnUnknownAlgorithmIsRefusedBeforeTheLengthsAreSent(t *testing.T) {
	meshtest.Run(t, 2, func(ctx context.Context, c *client.Comm) error {
		if unknown := client.WithAlgorithm("nonesuch"); c.Rank() == 0 {
			checkRefusals(t,
				refusal{second(client.AllgatherSlices(ctx, c, []int{1}, unknown)), "nonesuch"},
				refusal{second(client.AlltoallSlices(ctx, c, [][]int{nil, nil}, unknown)), "nonesuch"},
				refusal{second(client.BcastBytes(ctx, c, nil, 0, unknown)), "nonesuch"})
		}
		return client.Barrier(ctx, c)
	})
}
