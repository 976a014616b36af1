//go:build cluster

package test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

// impatient has the kubelet restart an evicted rank within seconds, and not minutes.
const impatient = "probes.liveness.periodSeconds=2,probes.liveness.failureThreshold=6,terminationGracePeriodSeconds=3"

// TestStepTimeout has a program hang in its step, heeding no context, and expects the kubelet to start it again.
func TestStepTimeout(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, sidecar := range []string{"sidecar.enabled=false", "sidecar.enabled=true"} {
		t.Run(sidecar, func(t *testing.T) {
			n := newNamespace(t)
			n.step("install")
			j := n.install("train", example(steps, slow), sidecar, impatient, "replicas=3,minReplicas=2,statefulSet.updateStrategy.type=OnDelete",
				"env[0].name=RANKMESH_STEP_TIMEOUT,env[0].value=15s")
			at := j.trains(3, progress{})

			n.step("replace a pod by one that hangs")
			j.upgrade(example(steps, "1h"))
			j.must("kubectl", "delete", "pod", j.pod(2))
			j.awaitField("pod/"+j.pod(2), "{.status.containerStatuses[0].lastState.terminated.exitCode}", "137")
			if out := j.must("kubectl", "logs", j.selector("rank"), "--container=program", "--tail=-1", "--ignore-errors"); !strings.Contains(out, "step timeout") && !strings.Contains(out, "evicted a rank") {
				t.Errorf("no rank tells of the eviction:\n%s", out)
			}
			j.trains(2, progress{step: at.step, epoch: at.epoch + 2})

			n.step("see it join again")
			j.await("a second eviction of "+j.pod(2), func() error {
				out, err := j.try("kubectl", "logs", j.pod(0), "--container=program")
				if m := stepLine.FindAllStringSubmatch(out, -1); m == nil || number(m[len(m)-1][3]) < at.epoch+5 {
					return errors.Join(err, fmt.Errorf("rank 0 ends with %q", out[max(0, len(out)-300):]))
				}
				return nil
			})
			equal(t, "restarts of the others", strings.Join(j.pods(".status.containerStatuses[0].restartCount")[:2], " "), "0 0")
			n.step("done")
		})
	}
}

// TestEvictedIndexes checks that the eviction of one index does not lengthen the wait of the next.
func TestEvictedIndexes(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	j := n.install("finite", example(steps, slow), "workload=Job,replicas=3,minReplicas=2")
	at := j.trains(3, progress{})
	for index := range 3 {
		n.step(fmt.Sprint("evict index ", index))
		pod := j.pods(".metadata.name")[index]
		eviction := n.file(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "` + pod + `"}}`)
		n.await("the budget to allow an eviction", func() error {
			return failure(j.try("kubectl", "create", "--raw", "/api/v1/namespaces/"+j.name+"/pods/"+pod+"/eviction", "--filename", eviction))
		})
		at = j.trains(3, progress{at.step, 3, at.epoch + 1})
	}
	// The Job's controller computes each index's back-off from this count.
	equal(t, "evictions by index", strings.Join(j.pods(`.metadata.annotations.batch\.kubernetes\.io/job-index-ignored-failure-count`), " "), "1 1 1")
	equal(t, "failures", j.field("job/"+j.full, "{.status.failed}"), "")
	n.step("done")
}

// TestEvictedDriver evicts a rank whose program is stuck beside its sidecar, while a spare waits.
func TestEvictedDriver(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install")
	j := n.install("side", example(steps, "1h"), impatient, "sidecar.enabled=true,replicas=3,minReplicas=1,rank.maxSize=2")
	j.rolledOut("")
	j.helmTest("spare")

	n.step("evict")
	j.must("kubectl", "exec", j.pod(0), "--", "rankmesh", "evict", j.pod(1))
	j.awaitField("pod/"+j.pod(1), "{.status.containerStatuses[0].restartCount}", "1")
	n.step("see the pod register again")
	j.await("a new rank in "+j.pod(1), func() error {
		out, err := j.try("kubectl", "exec", j.pod(1), "--", "rankmesh", "status", "--json")
		if err != nil {
			return err
		}
		for _, r := range decode[status](t, out).Ranks {
			if r.Name == j.pod(1) && r.Rank < 0 && r.State != "evicted" && r.State != "no answer" {
				return nil
			}
		}
		return errors.New(out)
	})
	n.step("done")
}
