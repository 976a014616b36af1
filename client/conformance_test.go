package client_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
	"github.com/rankmesh/rankmesh/internal/testing/conformance"
)

func launcher(opts ...meshtest.Option) conformance.Launcher {
	return func(t *testing.T, n int, f func(context.Context, *client.Comm) error) { meshtest.Run(t, n, f, opts...) }
}

// onNodes spreads the ranks over machines in turn.
func onNodes(nodes int) meshtest.Option {
	return meshtest.Configure(func(rank int, cfg *client.Config) { cfg.Node = fmt.Sprint("node-", rank%nodes) })
}

func TestEveryAlgorithmGivesTheResultsOfMPI(t *testing.T) {
	conformance.Run(t, conformance.Everything, launcher(onNodes(3)))
}

func TestTinyChunksGiveTheResultsOfMPI(t *testing.T) {
	conformance.Run(t, conformance.Defaults, launcher(onNodes(16), meshtest.ChunkSize(24)))
}
