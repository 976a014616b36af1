//go:build cluster

package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// TestServed follows the default release from one install to the next.
func TestServed(t *testing.T) {
	n := newNamespace(t)
	n.step("install")
	j := n.install("demo")
	first := j.world(4, 0)
	for _, r := range first.Ranks {
		equal(t, "node of "+r.Name, r.Node, j.field("pod/"+r.Name, "{.spec.nodeName}"))
	}

	n.step("grpcurl")
	j.inspect(2)

	n.step("helm test")
	j.helmTest("right on all 4 ranks")
	j.checkDashboard()

	n.step("upgrade")
	generated := func() [3]string {
		return [3]string{
			j.field("configmap/"+j.full, "{.data.deploymentToken}"),
			j.field("secret/"+j.full+"-tls", `{.data.tls\.crt}`),
			j.field("secret/"+j.full+"-etcd-tls", `{.data.tls\.crt}`),
		}
	}
	before := generated()
	j.upgrade("replicas=2")
	j.world(2, first.Epoch)
	equal(t, "the token and certificates are kept", generated() == before, true)
	for _, change := range []string{"etcd.replicas=3", "replicas=3,minReplicas=3", "rank.chunkSize=64KiB"} {
		if _, err := j.try("helm", j.upgradeArgs(change)...); err == nil || !regexp.MustCompile(`cannot (both )?change`).MatchString(err.Error()) {
			t.Errorf("%s: got %v, want a refusal", change, err)
		}
	}

	n.step("try to evict etcd")
	eviction := n.file(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "` + j.full + `-etcd-0"}}`)
	_, err := j.try("kubectl", "create", "--raw", "/api/v1/namespaces/"+j.name+"/pods/"+j.full+"-etcd-0/eviction", "--filename", eviction)
	if err == nil || !strings.Contains(err.Error(), "disruption budget") {
		t.Errorf("got %v, want a refusal", err)
	}

	n.step("hand the size to an autoscaler")
	j.must("kubectl", "scale", "statefulset", j.full, "--replicas=3")
	j.upgrade("statefulSet.autoscaled=true,minReplicas=1")
	equal(t, "replicas", j.field("statefulset/"+j.full, "{.spec.replicas}"), "3")

	n.step("uninstall, install again at once with a mistyped image, and correct that")
	old := j.pods(".metadata.uid")
	j.must("helm", "uninstall", j.release)
	j = n.install("demo", "replicas=3", mistyped())
	j.replaced(old, 3)
	j.awaitField("pod/"+j.full+"-etcd-0", waiting, "ErrImageNeverPull")
	j.upgrade(imageValues("image", ""), "image.pullPolicy=IfNotPresent,statefulSet.minReadySeconds=0")
	equal(t, "epoch", j.world(3, 0).Epoch, 1)
	for i, value := range generated() {
		equal(t, "a new token and certificates", value != before[i], true)
	}
	j.helmTest("right on all 3 ranks")
	n.step("done")
}

func (j *job) helmTest(want string) {
	j.t.Helper()
	j.must("helm", "test", j.release)
	if out := j.must("kubectl", "logs", j.full+"-test"); !strings.Contains(out, want) {
		j.t.Errorf("helm test printed %q, want %q", out, want)
	}
}

// inspect asks one of four ranks through a port-forward: as NOTES.txt does, and then with TLS.
func (j *job) inspect(rank int) {
	const health, topology = "grpc.health.v1.Health/Check", "rankmesh.v1.InspectService/GetTopology"
	dir := j.secret(j.full + "-tls")
	ca := []string{"-cacert", dir + "/ca.crt"}
	for _, how := range [][]string{
		{"-plaintext", j.forward(j.pod(rank), "7401")},
		append(ca, "-cert", dir+"/tls.crt", "-key", dir+"/tls.key", j.forward(j.pod(rank), "7400")),
	} {
		equal(j.t, "health", decode[struct{ Status string }](j.t, j.must("grpcurl", append(how, health)...)).Status, "SERVING")
		got := decode[struct {
			Rank    int
			Members []struct{ Name string }
		}](j.t, j.must("grpcurl", append(how, topology)...))
		equal(j.t, "rank", got.Rank, rank)
		equal(j.t, "members", len(got.Members), 4)
	}
	if _, err := j.try("grpcurl", append(ca, "-connect-timeout", "2", j.forward(j.pod(rank), "7400"), topology)...); err == nil {
		j.t.Error("the rank answered a client without a certificate")
	}
}

// checkDashboard checks that a rank exports the metrics that the dashboard draws, but for
// those that need a program that is taking steps. Some await a heartbeat.
func (j *job) checkDashboard() {
	drawn := regexp.MustCompile(`rankmesh_\w+`).FindAllString(read(j.t, chart+"/dashboards/rankmesh.json"), -1)
	drawn = slices.DeleteFunc(drawn, regexp.MustCompile(`_step$|checkpoint_age|lateness`).MatchString)
	j.await("the dashboard's metrics", func() error {
		metrics := j.metrics(2)
		for _, name := range drawn {
			if !regexp.MustCompile(`(?m)^` + name + `[ {]`).MatchString(metrics) {
				return fmt.Errorf("the rank does not export %s", name)
			}
		}
		return nil
	})
}

func (j *job) metrics(ordinal int) string {
	return j.must("kubectl", "get", "--raw", "/api/v1/namespaces/"+j.name+"/pods/"+j.pod(ordinal)+":7402/proxy/metrics")
}
