//go:build linux

// Floor times collectives over bare TCP sockets: no framing, no checks, no
// failure detection, one polling thread. It shows what Go and the kernel cost
// before any library adds to it.
//
//	floor RANK HOST:PORT,HOST:PORT,... OP,OP,... BYTES...
//
// Rank 0 prints op,ranks,bytes,usec for each.
package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "floor:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 4 {
		return errors.New("usage: floor RANK HOST:PORT,HOST:PORT,... OP,OP,... BYTES")
	}
	addresses := strings.Split(args[1], ",")
	rank, err := strconv.Atoi(args[0])
	if err != nil || rank < 0 || rank >= len(addresses) {
		return fmt.Errorf("rank %q is not from 0 to %d", args[0], len(addresses)-1)
	}
	m, err := connect(rank, addresses)
	if err != nil {
		return err
	}
	for op := range strings.SplitSeq(args[2], ",") {
		for _, size := range args[3:] {
			if err := m.time(op, size); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *mesh) time(op, size string) error {
	bytes, err := strconv.Atoi(size)
	if err != nil || bytes < 0 {
		return fmt.Errorf("%q is not a number of bytes", size)
	}
	w, err := m.workload(op, bytes/4)
	if err != nil {
		return err
	}
	if err := w.call(); err != nil {
		return err
	}
	if !slices.Equal(w.result, w.want) {
		return fmt.Errorf("%s gave a wrong result", op)
	}
	seconds, err := timing.Measure(w.call, m.slowest)
	if err == nil && m.rank == 0 {
		fmt.Printf("%s,%d,%d,%.2f\n", op, m.size, bytes, seconds*1e6)
	}
	return err
}
