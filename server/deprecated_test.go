package server_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/membership"
	"github.com/rankmesh/rankmesh/server"
)

// joinDeprecated runs f on two ranks, of which one uses Join and one Start.
func joinDeprecated(t *testing.T, f func(ctx context.Context, c *server.Comm) error) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	base := server.Config{Size: 2, Memory: membership.NewMemory(), Logger: slog.New(slog.DiscardHandler)}
	start := func(ctx context.Context, cfg server.Config) (*server.Comm, error) {
		r, err := server.Start(ctx, cfg)
		if err != nil {
			return nil, err
		}
		t.Cleanup(func() { _ = r.Close() })
		if r.Addr() == nil || r.FailureTimeout() != 5*time.Second || r.Logger() != cfg.Logger {
			return nil, fmt.Errorf("the rank has address %v and failure timeout %v", r.Addr(), r.FailureTimeout())
		}
		return r.Join(ctx)
	}
	var ranks sync.WaitGroup
	for i, join := range []func(context.Context, server.Config) (*server.Comm, error){server.Join, start} {
		ranks.Go(func() {
			cfg := base
			cfg.Name = fmt.Sprint("rank-", i)
			c, err := join(ctx, cfg)
			if err == nil {
				err = errors.Join(f(ctx, c), c.Close())
			}
			if err != nil {
				t.Errorf("%s: %v", cfg.Name, err)
				cancel()
			}
		})
	}
	ranks.Wait()
}

// sumRanks adds the ranks' numbers plus one, with Do and then with Start.
func sumRanks(ctx context.Context, c *server.Comm) error {
	bytes, err := colls.TypeOf[uint8]()
	if err != nil {
		return err
	}
	sums, mine := make([]byte, 2), []byte{byte(c.Rank() + 1)}
	if err := c.Do(ctx, &colls.Call{Kind: colls.Allreduce, Type: bytes, Op: colls.Sum, Send: mine, Recv: sums[:1]}); err != nil {
		return err
	}
	r := c.Start(ctx, &colls.Call{Kind: colls.Allreduce, Type: bytes, Op: colls.Sum, Send: mine, Recv: sums[1:]})
	<-r.Done()
	if want := byte(c.Size() * (c.Size() + 1) / 2); r.Wait() != nil || sums[0] != want || sums[1] != want {
		return fmt.Errorf("the sums on %d ranks are %v, with error %w", c.Size(), sums, r.Wait())
	}
	return nil
}

func TestDeprecatedCommunicators(t *testing.T) {
	joinDeprecated(t, func(ctx context.Context, c *server.Comm) error {
		if none, err := c.Split(ctx, -1, 0); none != nil || err != nil {
			return fmt.Errorf("a negative color gave %v and %w", none, err)
		}
		grid, err := c.Cart(ctx, []int{2, 1}, []bool{true, false})
		if err != nil {
			return err
		}
		other := []int{1 - c.Rank()}
		reversed, err1 := c.Split(ctx, 0, -c.Rank())
		dup, err2 := grid.Dup(ctx)
		row, err3 := grid.CartSub(ctx, []bool{false, true})
		graph, err4 := c.Graph(ctx, other, other)
		if err := errors.Join(err1, err2, err3, err4); err != nil {
			return err
		}
		if reversed.Rank() != other[0] || reversed.Members()[0].Name != "rank-1" || row.Size() != 1 || dup.IsWorld() || !c.IsWorld() ||
			!slices.Equal(dup.Topology().Dims(), []int{2, 1}) || !slices.Equal(graph.Topology().Sources(), other) {
			return errors.New("a derived communicator has the wrong shape")
		}
		for _, c := range []*server.Comm{c, reversed, dup, row, graph} {
			if err := sumRanks(ctx, c); err != nil {
				return err
			}
		}
		return nil
	})
}

func TestDeprecatedMessages(t *testing.T) {
	joinDeprecated(t, func(ctx context.Context, c *server.Comm) error {
		bytes, err := colls.ParseType("uint8")
		if err != nil {
			return err
		}
		posted := 0
		m := server.Message{Peer: 2, Tag: 7, Type: bytes, Data: []byte("hello"), Posted: func() { posted++ }}
		if err := c.Send(ctx, m); !errors.Is(err, client.ErrInvalidArgument) || posted != 0 {
			return fmt.Errorf("a send to no rank gave %w, and was posted %d times", err, posted)
		}
		m.Peer = 1 - c.Rank()
		if err := c.Send(ctx, m); err != nil {
			return err
		}
		m.Peer, m.Tag, m.Data = server.Any, server.Any, make([]byte, 9)
		e, err := c.Recv(ctx, m)
		if want := (server.Envelope{Source: 1 - c.Rank(), Tag: 7, Count: 5}); err != nil || e != want || string(m.Data[:5]) != "hello" || posted != 2 {
			return fmt.Errorf("received %q as %+v, with error %w, after %d were posted", m.Data, e, err, posted)
		}
		return nil
	})
}

func TestDeprecatedReformAndFinish(t *testing.T) {
	joinDeprecated(t, func(ctx context.Context, c *server.Comm) error {
		if c.Rank() == 1 {
			c.Abort(client.ErrAborted, "on purpose")
		}
		<-c.Done()
		if err := blames(c.Err(), client.ErrAborted, "rank-1"); err != nil {
			return err
		}
		next, err := c.Reform(ctx, membership.Progress{HasState: true, Applied: 4, Held: true})
		if err != nil {
			return err
		}
		if v := next.Verdict(); next.Epoch() != c.Epoch()+1 || v != (membership.Verdict{Applied: 5, Holders: 2, HasState: true}) {
			err = fmt.Errorf("epoch %d has the verdict %+v", next.Epoch(), v)
		}
		return errors.Join(err, sumRanks(ctx, next), next.Finish(ctx, membership.Progress{HasState: true, Applied: 5}), next.Close())
	})
}
