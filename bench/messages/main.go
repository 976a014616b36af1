//go:build linux

// Messages measures sends and receives between two ranks. It uses only the first
// release's API, so that it can be built against that too.
//
//	rankmesh run -n 2 -- messages pingpong BYTES   round trips of one message
//	rankmesh run -n 2 -- messages late MIB         a message that is received after the next one
//	rankmesh run -n 2 -- messages pending COUNT    so many IRecv, and as many ISend in reverse order
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/rankmesh/rankmesh/client"
)

var cases = map[string]func(ctx context.Context, c *client.Comm, n int) error{"pingpong": pingPong, "late": late, "pending": pending}

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string) error {
	usage := errors.New("usage: rankmesh run -n 2 -- messages pingpong BYTES | late MIB | pending COUNT")
	if len(args) != 2 || cases[args[0]] == nil {
		return usage
	}
	n, err := strconv.Atoi(args[1])
	if err != nil || n < 0 {
		return usage
	}
	world, err := client.Join(ctx, client.Config{})
	if err != nil {
		return err
	}
	defer world.Close()
	if world.Size() != 2 {
		return usage
	}
	if err := client.Barrier(ctx, world); err != nil {
		return err
	}
	start := time.Now()
	var used syscall.Rusage
	if err := errors.Join(cases[args[0]](ctx, world, n), client.Barrier(ctx, world), syscall.Getrusage(syscall.RUSAGE_SELF, &used)); err != nil {
		return err
	}
	fmt.Printf("rank %d: %.2f s, %.2f CPU-seconds, at most %d MiB\n",
		world.Rank(), time.Since(start).Seconds(), time.Duration(used.Utime.Nano()+used.Stime.Nano()).Seconds(), used.Maxrss>>10)
	return nil
}

func pingPong(ctx context.Context, c *client.Comm, size int) error {
	data, times := make([]byte, size), make([]time.Duration, min(5000, 1+(256<<20)/(size+1)))
	for i := range times {
		start := time.Now()
		for sender := range 2 {
			var err error
			if c.Rank() == sender {
				err = client.Send(ctx, c, data, 1-sender, 0)
			} else {
				_, err = client.Recv(ctx, c, data, sender, 0)
			}
			if err != nil {
				return err
			}
		}
		times[i] = time.Since(start)
	}
	if slices.Sort(times); c.Rank() == 0 {
		fmt.Println("the median round trip takes", times[len(times)/2])
	}
	return nil
}

func late(ctx context.Context, c *client.Comm, mib int) error {
	if c.Rank() == 0 {
		data := bytes.Repeat([]byte{1}, mib<<20)
		return client.WaitAll(client.ISend(ctx, c, data, 1, 0), client.ISend(ctx, c, []byte{2}, 1, 1))
	}
	if _, err := client.Recv(ctx, c, []byte{0}, 0, 1); err != nil {
		return err
	}
	data := make([]byte, mib<<20)
	if _, err := client.Recv(ctx, c, data, 0, 0); err != nil || bytes.Count(data, []byte{1}) != len(data) {
		return errors.Join(errors.New("the message did not come whole"), err)
	}
	return nil
}

func pending(ctx context.Context, c *client.Comm, n int) error {
	got, requests := make([]int64, n), make([]*client.Request, 0, 2*n)
	for tag := range n {
		requests = append(requests, client.IRecv(ctx, c, got[tag:tag+1], 1-c.Rank(), tag))
	}
	for tag := n - 1; tag >= 0; tag-- {
		requests = append(requests, client.ISend(ctx, c, []int64{int64(tag)}, 1-c.Rank(), tag))
	}
	if err := client.WaitAll(requests...); err != nil {
		return err
	}
	for tag, v := range got {
		if v != int64(tag) {
			return fmt.Errorf("the receive with tag %d took message %d", tag, v)
		}
	}
	return nil
}
