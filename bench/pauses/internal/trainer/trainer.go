//go:build linux

// Package trainer is the loop of the ranks that bench/pauses starts. It uses only
// what the last release has, so that it builds against that too.
package trainer

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

const computeTime = 20 * time.Millisecond

// Bytes is a state that is saved and loaded in place.
type Bytes []byte

// NewBytes returns a state whose memory is resident.
func NewBytes(size int) Bytes {
	b := make(Bytes, size)
	for i := 0; i < size; i += 512 {
		b[i] = 1
	}
	return b
}

// Save implements elastic.State.
func (b Bytes) Save(w io.Writer) error {
	for piece := range slices.Chunk(b, 4<<20) {
		if _, err := w.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

// Load implements elastic.State.
func (b Bytes) Load(r io.Reader) error {
	_, err := io.ReadFull(r, b)
	return err
}

// Size returns the bytes of state that the command line asks for.
func Size() int {
	size, err := strconv.Atoi(os.Args[len(os.Args)-1])
	check(err)
	return size
}

// Run waits for a line of input, joins, and prints a line for each step until the
// process is killed. held returns the bytes of state that the rank has.
func Run(state elastic.State, held func() int, options ...elastic.Option) {
	fmt.Println("waiting")
	bufio.NewScanner(os.Stdin).Scan()
	ctx := context.Background()
	world, err := client.Join(ctx, client.Config{})
	check(err)
	group, err := elastic.New(ctx, world, state, options...)
	check(err)
	for x := make([]float32, 1024); ; {
		start := time.Now()
		check(group.Step(ctx, func(ctx context.Context, s elastic.Step) error {
			time.Sleep(computeTime)
			return client.Allreduce(ctx, s.Comm, x, x, client.Sum)
		}, func() error { return nil }))
		fmt.Printf("step ranks=%d ns=%d held=%d peak=%d\n", group.Size(), time.Since(start), held(), peakMemory())
	}
}

var highWaterMark = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

func peakMemory() int {
	status, err := os.ReadFile("/proc/self/status")
	check(err)
	kibibytes, err := strconv.Atoi(string(highWaterMark.FindSubmatch(status)[1]))
	check(err)
	return kibibytes << 10
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
