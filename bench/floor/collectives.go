//go:build linux

package main

import (
	"fmt"
	"slices"

	"gonum.org/v1/gonum/blas/blas32"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/unsafeslice"
)

const (
	chunk      = 64 << 10 // elements in a message of the ring, which stays in cache
	smallCount = 16 << 10 // up to here, fewer rounds matter more than fewer bytes
)

// A workload is a call, and what its first run should leave in result.
type workload struct {
	call         func() error
	result, want []float32
}

func filled(count, value int) []float32 { return slices.Repeat([]float32{float32(value)}, count) }

// workload prepares op on n elements, to which each rank contributes its number plus one.
func (m *mesh) workload(op string, n int) (workload, error) {
	switch op {
	case "allreduce":
		data, scratch := filled(n, m.rank+1), make([]float32, chunk)
		reduce := m.ring
		if n <= smallCount && m.size&(m.size-1) == 0 {
			reduce = m.doubling
		}
		return workload{func() error { return reduce(data, scratch) }, data, filled(n, m.size*(m.size+1)/2)}, nil
	case "allgather":
		return m.direct(func(int, int) int { return n / m.size }, true), nil
	case "alltoallv":
		return m.direct(func(source, dest int) int { return timing.Skewed(n, m.size, source, dest) }, false), nil
	case "neighbor_alltoall":
		// On a periodic line; of two ranks, each is both neighbors of the other.
		return m.direct(func(source, dest int) (count int) {
			for _, step := range []int{1, m.size - 1} {
				if dest == (source+step)%m.size {
					count += n / 2
				}
			}
			return count
		}, false), nil
	}
	return workload{}, fmt.Errorf("unknown op %q; choose allreduce, allgather, alltoallv or neighbor_alltoall", op)
}

// direct sends every peer its block at once: one and the same block if shared.
func (m *mesh) direct(count func(source, dest int) int, shared bool) workload {
	var w workload
	for peer := range m.size {
		w.want = append(w.want, filled(count(peer, m.rank), peer+1)...)
	}
	w.result = make([]float32, len(w.want))
	var (
		plan, running []transfer
		own           transfer
		send          []float32
	)
	rest := w.result
	for peer := range m.size {
		if !shared || peer == 0 {
			send = filled(count(m.rank, peer), m.rank+1)
		}
		t := transfer{peer, unsafeslice.Bytes(send), unsafeslice.Bytes(rest[:count(peer, m.rank)])}
		rest = rest[count(peer, m.rank):]
		if peer == m.rank {
			own = t
		} else {
			plan = append(plan, t)
		}
	}
	w.call = func() error {
		copy(own.recv, own.send)
		running = append(running[:0], plan...)
		return m.exchange(running...)
	}
	return w
}

func add(sum, term []float32) {
	blas32.Implementation().Saxpy(len(sum), 1, term, 1, sum, 1)
}

func (m *mesh) doubling(data, scratch []float32) error {
	for distance := 1; distance < m.size; distance *= 2 {
		if err := m.exchange(transfer{m.rank ^ distance, unsafeslice.Bytes(data), unsafeslice.Bytes(scratch[:len(data)])}); err != nil {
			return err
		}
		add(data, scratch)
	}
	return nil
}

// ring takes one segment at a time through reduce-scatter and allgather.
func (m *mesh) ring(data, scratch []float32) error {
	left, right := (m.rank+m.size-1)%m.size, (m.rank+1)%m.size
	for segment := range slices.Chunk(data, chunk*m.size) {
		block := func(behind int) []float32 {
			i := (m.rank + 2*m.size - behind) % m.size
			return segment[len(segment)*i/m.size : len(segment)*(i+1)/m.size]
		}
		for round := range 2 * (m.size - 1) {
			reducing, next := round < m.size-1, block(round+1)
			into := next
			if reducing {
				into = scratch[:len(next)]
			}
			err := m.exchange(transfer{peer: right, send: unsafeslice.Bytes(block(round))}, transfer{peer: left, recv: unsafeslice.Bytes(into)})
			if err != nil {
				return err
			}
			if reducing {
				add(next, into)
			}
		}
	}
	return nil
}

func (m *mesh) slowest(own float64) (float64, error) {
	all := make([]float64, m.size)
	all[m.rank] = own
	var transfers []transfer
	for peer := range m.size {
		if peer != m.rank {
			transfers = append(transfers, transfer{peer, unsafeslice.Bytes(all[m.rank : m.rank+1]), unsafeslice.Bytes(all[peer : peer+1])})
		}
	}
	err := m.exchange(transfers...)
	return slices.Max(all), err
}
