//go:build cluster

package test

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

// TestQueuedJob resumes a suspended Job as a queue would, and finishes it with an index that never gets a pod.
func TestQueuedJob(t *testing.T) {
	skipIfShort(t)
	const steps = 500
	n := newNamespace(t)
	n.step("install")
	j := n.install("finite", example(steps, "0s"), "workload=Job,replicas=3,minReplicas=2,rank.startWait=5s,job.suspend=true",
		"checkpoint.enabled=true,checkpoint.accessModes={ReadWriteOnce}")
	j.rolledOut("-etcd")
	equal(t, "pods while suspended", len(j.pods(".metadata.name")), 0)

	n.step("resume, and let indexes 1 and 2 be scheduled")
	j.must("kubectl", "patch", "job", j.full, "--type=merge", "--patch", `{"spec": {"template": {"spec": {"schedulingGates": [{"name": "room"}]}}}}`)
	j.must("kubectl", "patch", "job", j.full, "--type=merge", "--patch", `{"spec": {"suspend": false}}`)
	j.replaced(nil, 3)
	for _, pod := range j.pods(".metadata.name")[1:] {
		j.must("kubectl", "patch", "pod", pod, "--type=merge", "--patch", `{"spec": {"schedulingGates": null}}`)
	}
	model := j.completes(2)

	n.step("see etcd go")
	j.must("kubectl", "wait", "--for=condition=Complete", "--timeout=-1s", "job/"+j.full+"-cleanup-1")
	j.must("kubectl", "wait", "--for=delete", "--timeout=-1s", "pod/"+j.full+"-etcd-0")

	n.step("extract the model")
	equal(t, "model", modelIn(t, j.followNotes("Get the result once the pods have gone:")), model)
	n.step("done")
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
	j := n.install("side", example(steps, "1h"), "sidecar.enabled=true,replicas=3,minReplicas=1,rank.maxSize=2,probes.liveness.periodSeconds=2")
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

// TestRecipe runs the Job inside the recipe for JobSet, after a change to etcd's authorities.
func TestRecipe(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install etcd alone")
	store := n.install("store", "replicas=0")
	store.rolledOut("-etcd")

	n.step("add an authority")
	secret, etcd := store.full+"-etcd-tls", store.full+"-etcd-0"
	both := read(t, store.secret(secret)+"/ca.crt") + read(t, certtest.New(t).Issue().CA)
	n.must("kubectl", "patch", "secret", secret, "--patch", `{"data": {"ca.crt": "`+base64.StdEncoding.EncodeToString([]byte(both))+`"}}`)
	n.await("etcd to restart", func() error {
		if !strings.Contains(n.must("kubectl", "logs", etcd), "restarting etcd") {
			return errors.New("its log does not say so")
		}
		return nil
	})

	n.step("run the recipe")
	var set struct {
		Spec struct {
			ReplicatedJobs []struct {
				Template struct{ Spec json.RawMessage }
			}
		}
	}
	if err := yaml.Unmarshal([]byte(strings.ReplaceAll(read(t, "../recipes/jobset.yaml"), "rankmesh:dev", *image)), &set); err != nil {
		t.Fatal(err)
	}
	n.must("kubectl", "create", "--filename", n.file(fmt.Sprintf(
		`{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": %s}`, set.Spec.ReplicatedJobs[0].Template.Spec)))
	n.must("kubectl", "wait", "--for=condition=Complete", "--timeout=-1s", "job/train")
	store.model(strings.Fields(n.must("kubectl", "get", "pods", "--selector=job-name=train", "--output=name")))
	equal(t, "restarts of etcd's container", n.field("pod/"+etcd, "{.status.containerStatuses[0].restartCount}"), "0")
	n.step("done")
}
