//go:build linux

package client_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/testing/conformance"
)

// The transports, slowest first.
var transports = []string{"grpcstream", "lane", "shm"}

// An offer gives the fastest transport that a rank offers, as an index of transports.
type offer func(rank int) int

var offers = map[string]offer{
	"grpcstream": func(int) int { return 0 },
	"lane":       func(int) int { return 1 },
	"shm":        func(int) int { return 2 },
	"mixed":      func(rank int) int { return []int{2, 1, 2, 0}[rank%4] },
}

// launch runs f once every pair of ranks has the transport that their offers allow.
func (o offer) launch(t *testing.T, n int, f func(context.Context, *client.Comm) error) {
	meshtest.Run(t, n, func(ctx context.Context, world *client.Comm) error {
		if err := client.Alltoall(ctx, world, make([]int, n), make([]int, n), client.WithAlgorithm("pairwise")); err != nil {
			return err
		} else if err := o.await(ctx, world); err != nil {
			return err
		}
		return f(ctx, world)
	}, onNodes(3), meshtest.Configure(func(rank int, cfg *client.Config) { cfg.Transports = strings.Join(transports[:o(rank)+1], ",") }))
}

func (o offer) await(ctx context.Context, world *client.Comm) error {
	if world.Size() == 1 {
		return nil
	}
	conn, err := grpc.NewClient("passthrough:///"+world.Members()[world.Rank()].Addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer conn.Close()
	for links := []*pb.LinkView(nil); ; time.Sleep(5 * time.Millisecond) {
		status, err := pb.NewInspectServiceClient(conn).GetStatus(ctx, new(pb.GetStatusRequest))
		if err != nil {
			return fmt.Errorf("the links are %v: %w", links, err)
		}
		links = status.GetLinks()
		if len(links) == world.Size()-1 && !slices.ContainsFunc(links, func(l *pb.LinkView) bool {
			return l.GetTransport() != transports[min(o(world.Rank()), o(int(l.GetRank())))]
		}) {
			return client.Barrier(ctx, world)
		}
	}
}

func TestConformanceToMPIOnLanesAndInSharedMemory(t *testing.T) {
	for _, name := range []string{"lane", "shm"} {
		t.Run(name, func(t *testing.T) { conformance.Run(t, conformance.Defaults, offers[name].launch) })
	}
}

// Each is held to the same serial reference. The counts reach beyond a ring and a chunk.
func TestOneRandomProgramGivesTheSameResultsOnEveryTransport(t *testing.T) {
	const n = 5
	for name, o := range offers {
		t.Run(name, func(t *testing.T) {
			var p program
			for seed := range 120 {
				p.calls = append(p.calls, drawCall(n, []int{70, 70, 70, 3000, 3000, 70, 3000, 40_000}[seed%8]).Example(seed))
			}
			o.launch(t, n, func(ctx context.Context, world *client.Comm) error {
				ring, err := world.Cart(ctx, []int{n}, []bool{true})
				if err != nil {
					return err
				}
				return p.run(ctx, ring) // it changes to the faster paths on the way
			})
		})
	}
}
