// Package dialtest tests Dial against served ranks.
package dialtest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/testing/servicetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type program = func(context.Context, *client.Comm) error

// drive runs f as the driver of the rank at an address.
func drive(ctx context.Context, address string, f program, opts ...client.DialOption) error {
	world, err := client.Dial(ctx, address, opts...)
	if err != nil {
		return err
	}
	return errors.Join(f(ctx, world), world.Close())
}

// driveAll runs f on all served ranks, and on Join ranks up to a total of n. The
// drivers of even ranks use shared memory, and the others gRPC.
func driveAll(j *servicetest.Job, n int, f program) {
	j.Each(n, func(ctx context.Context, i int) error {
		if i < len(j.Ranks) {
			return drive(ctx, []string{j.Socket(i), j.Addr(i)}[i%2], f)
		}
		world, err := client.Join(ctx, j.Config(i).Rank)
		if err != nil {
			return err
		}
		return errors.Join(f(ctx, world), world.Close())
	})
}

// meeting returns a function that blocks until n have called it. A test that ends
// its first epoch at once needs it: a late driver would begin in the next.
func meeting(n int) func() {
	var all sync.WaitGroup
	all.Add(n)
	return func() {
		all.Done()
		all.Wait()
	}
}

// count checks with an allreduce that the world has the given size.
func count(ctx context.Context, c *client.Comm, size int) error {
	n := []int32{1}
	if err := client.Allreduce(ctx, c, n, n, client.Sum); err != nil {
		return err
	}
	if int(n[0]) != size || c.Size() != size {
		return fmt.Errorf("counted %d ranks in a world of %d, want %d", n[0], c.Size(), size)
	}
	return nil
}

// reformTo reforms until the world has the given size, checks it and closes it.
func reformTo(ctx context.Context, c *client.Comm, size int) error {
	for {
		next, err := c.Reform(ctx)
		if errors.Is(err, client.ErrEvicted) {
			continue
		}
		if err != nil {
			return err
		}
		if c = next; c.Size() != size {
			continue
		}
		if err := count(ctx, c, size); !errors.Is(err, client.ErrPeerLost) && !errors.Is(err, client.ErrAborted) {
			return errors.Join(err, c.Close())
		}
	}
}

// blames returns an error unless err has the class and names the rank.
func blames(err, class error, rank int) error {
	e, ok := errors.AsType[*client.Error](err)
	if !ok || !errors.Is(err, class) || e.Rank != rank || e.Name != fmt.Sprint("rank-", rank) || e.Epoch == 0 {
		return errors.Join(fmt.Errorf("want %w of rank %d, got %#v", class, rank, *cmp.Or(e, new(client.Error))), err)
	}
	return nil
}

func is(err, class error) error {
	if !errors.Is(err, class) {
		return errors.New(fmt.Sprint("got ", err, ", want ", class))
	}
	return nil
}

// A relay stands between a driver and its rank, to kill or silence the driver.
type relay struct {
	net.Listener
	mu     sync.Mutex
	conns  []net.Conn
	silent map[net.Conn]bool
	// lastRequest, if set, is part of the request from which on answers are dropped.
	lastRequest []byte
}

func newRelay(t *testing.T, to string) *relay { return newRelayOn(t, "tcp", "127.0.0.1:0", to) }

func newRelayOn(t *testing.T, network, address, to string) *relay {
	l, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	r := &relay{Listener: l, silent: map[net.Conn]bool{}}
	t.Cleanup(r.kill)
	go func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial(network, to)
			if err != nil {
				near.Close()
				continue
			}
			r.mu.Lock()
			r.conns = append(r.conns, near, far)
			r.mu.Unlock()
			go r.pass(near, far)
			go r.pass(far, near)
		}
	}()
	return r
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func (r *relay) pass(from, to net.Conn) {
	silent := func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.silent[from]
	}
	_, _ = io.Copy(writerFunc(func(p []byte) (int, error) {
		if silent() {
			return len(p), nil
		}
		r.mu.Lock()
		if r.lastRequest != nil && bytes.Contains(p, r.lastRequest) {
			r.silent[to], r.lastRequest = true, nil
		}
		r.mu.Unlock()
		return to.Write(p)
	}), from)
	if !silent() {
		to.Close()
	}
}

// silence drops all that the present connections carry, and keeps them open.
func (r *relay) silence() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.conns {
		r.silent[c] = true
	}
}

func (r *relay) dropAnswersAfter(request string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastRequest = []byte(request)
}

// cut closes the present connections.
func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.conns {
		c.Close()
	}
}

func (r *relay) kill() {
	r.Close()
	r.cut()
}
