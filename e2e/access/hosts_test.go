//go:build system && linux

package access_test

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func TestCallersOnAnotherHost(t *testing.T) {
	programs, err := testbed.Build(t.Context(), testbed.Rankmesh)
	must(t, err)
	defer programs.Remove()
	cluster, err := testbed.NewCluster(t.Context(), programs, 2, "none")
	must(t, err)
	defer cluster.Close()
	ctx, rankmesh := testContext(t), programs.Path(testbed.Rankmesh)
	ranks := startServed(t, cluster, rankmesh, "far", "RANKMESH_LISTEN=7400", "RANKMESH_HEALTH_LISTEN=7401", "RANKMESH_FAILURE_TIMEOUT=5m")

	expect := func(host int, want string, argv ...string) {
		t.Helper()
		argv = cluster.Hosts.On(host, argv...)
		// A refusal is an expected outcome, so the output decides.
		if out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); !strings.Contains(string(out), want) {
			t.Errorf("%q: want %q, got %v\n%s", argv, want, err, out)
		}
	}
	const (
		health   = "grpc.health.v1.Health/Check"
		topology = "rankmesh.v1.InspectService/GetTopology"
	)
	far := cluster.Hosts.Address(0)
	expect(1, far+":7400", "grpcurl", "-plaintext", far+":7400", topology) // it advertises the route to etcd
	expect(0, far+":7400", "grpcurl", "-plaintext", "127.0.0.1:7401", topology)
	expect(1, "only health checks", "grpcurl", "-plaintext", far+":7401", topology)
	expect(1, "SERVING", "grpcurl", "-plaintext", far+":7400", health)
	expect(1, "only on loopback", "grpcurl", "-plaintext", "-d", "{}", far+":7400", "rankmesh.v1.CollectiveService/Allreduce")

	ranks[1].Signal(syscall.SIGSTOP)
	expect(testbed.Bridge, "rank 1 ("+testbed.RankName(1)+") does not answer", rankmesh, "status", "--etcd", cluster.Endpoint, "--job", "far")
}
