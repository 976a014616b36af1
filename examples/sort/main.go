// Sort orders records that are spread over the ranks, by sample sort.
//
// The ranks agree on splitters from samples of their records, and one Alltoallv
// takes every record to the rank that owns its range.
//
//	rankmesh run -n 4 -- go run ./examples/sort
//
// The fingerprint of the result is the same for any number of ranks.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"

	"github.com/rankmesh/rankmesh/client"
)

// A record holds no pointers, so it travels as it is.
type record struct {
	Key uint32
	ID  uint32 // unique, so that many equal keys can still be split evenly
}

func compare(a, b record) int { return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.ID, b.ID)) }

func main() {
	log.SetFlags(0)
	count := flag.Int("records", 1_000_000, "records on all ranks together")
	flag.Parse()
	if err := run(context.Background(), *count); err != nil {
		log.Fatal(err)
	}
}

const maxRecords = 1 << 28

func run(ctx context.Context, count int) (err error) {
	if count < 0 || count > maxRecords {
		return fmt.Errorf("-records is %d; use 0 to %d", count, maxRecords)
	}
	world, err := client.Join(ctx, client.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, world.Close()) }()

	sorted, err := sampleSort(ctx, world, generate(world, count))
	if err != nil {
		return err
	}
	first, sum, err := fingerprint(ctx, world, sorted)
	if err != nil {
		return err
	}
	fmt.Printf("rank %d holds %d records from position %d; fingerprint=%016x\n", world.Rank(), len(sorted), first, sum)
	return nil
}

// generate returns this rank's share of count records, most with small keys.
func generate(c *client.Comm, count int) []record {
	var records []record
	for id := c.Rank(); id < count; id += c.Size() {
		bits := rand.NewPCG(uint64(id), 1).Uint64()
		records = append(records, record{Key: uint32(bits) >> (bits >> 59), ID: uint32(id)})
	}
	return records
}

// sampleSort returns this rank's part of the result. Lower ranks get the
// smaller records.
func sampleSort(ctx context.Context, c *client.Comm, records []record) ([]record, error) {
	slices.SortFunc(records, compare)

	const samplesPerRank = 64
	gathered, err := client.AllgatherSlices(ctx, c, evenlySpaced(records, samplesPerRank))
	if err != nil {
		return nil, err
	}
	samples := slices.Concat(gathered...)
	slices.SortFunc(samples, compare)

	// Each rank's range begins at its splitter.
	sendCounts, recvCounts := make([]int, c.Size()), make([]int, c.Size())
	end := len(records)
	for rank, splitter := range slices.Backward(evenlySpaced(samples, c.Size())) {
		start, _ := slices.BinarySearchFunc(records, splitter, compare)
		sendCounts[rank], end = end-start, start
	}
	if err := client.Alltoall(ctx, c, sendCounts, recvCounts); err != nil {
		return nil, err
	}
	total := 0
	for _, n := range recvCounts {
		total += n
	}
	mine := make([]record, total)
	if err := client.Alltoallv(ctx, c, records, client.Layout{Counts: sendCounts}, mine, client.Layout{Counts: recvCounts}); err != nil {
		return nil, err
	}
	slices.SortFunc(mine, compare)
	return mine, nil
}

// evenlySpaced picks n records, starting with the first, or none if there are none.
func evenlySpaced(records []record, n int) []record {
	var picked []record
	for i := 0; i < n && len(records) > 0; i++ {
		picked = append(picked, records[i*len(records)/n])
	}
	return picked
}

// fingerprint returns the position of this rank's first record in the whole
// result, and a sum that depends on the position of every record.
func fingerprint(ctx context.Context, c *client.Comm, sorted []record) (int, uint64, error) {
	first := []int{0}
	if err := client.Exscan(ctx, c, []int{len(sorted)}, first, client.Sum); err != nil {
		return 0, 0, err
	}
	sum := []uint64{0}
	for i, r := range sorted {
		sum[0] += rand.NewPCG(uint64(first[0]+i), uint64(r.Key)<<32|uint64(r.ID)).Uint64()
	}
	err := client.Allreduce(ctx, c, sum, sum, client.Sum)
	return first[0], sum[0], err
}
