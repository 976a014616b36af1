//go:build cluster

package test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	steps = 2000
	// At this pace a run outlasts any test, until the test lifts the delay.
	slow = "500ms"
)

// TestTraining disturbs a run in every way, and expects the model of one that was left alone.
func TestTraining(t *testing.T) {
	n := newNamespace(t)
	n.step("install")
	j := n.install("train", trainer(steps, slow), "minReplicas=2,checkpoint.enabled=true")
	at := j.trains(4, progress{})
	j.world(4, 0)
	untouched := j.container(j.pod(0))

	n.step("delete a pod")
	j.must("kubectl", "delete", "pod", j.pod(1))
	at = j.trains(4, at)

	n.step("kill a container")
	j.crash(j.pod(2), "program")
	at = j.trains(4, at)

	n.step("scale to 6")
	j.upgrade("replicas=6")
	at = j.trains(6, at)

	n.step("scale to 3")
	j.upgrade("replicas=3")
	j.trains(3, at)
	j.world(3, 0)

	n.step("stop etcd, and start it again")
	j.must("kubectl", "scale", "statefulset", j.full+"-etcd", "--replicas=0")
	j.must("kubectl", "wait", "--for=delete", "--timeout=-1s", "pod/"+j.full+"-etcd-0")
	at = j.trains(3, progress{}) // wherever it is, now that etcd has gone
	at = j.trains(3, progress{step: at.step + 4})
	j.must("kubectl", "scale", "statefulset", j.full+"-etcd", "--replicas=1")
	j.rolledOut("-etcd")
	equal(t, "epoch after etcd's restart", j.world(3, 0).Epoch, at.epoch)
	equal(t, "rank 0's container", j.container(j.pod(0)), untouched)

	n.step("roll an upgrade")
	old := j.pods(".metadata.uid")
	j.upgrade("env[0].name=VERSION,env[0].value=2")
	j.replaced(old, 3)
	before := at
	at = j.trains(3, at)
	j.continued(before)
	if !testing.Short() {
		j.helmTest(j.pod(2))
	}

	n.step("delete every rank's pod")
	old = j.pods(".metadata.uid")
	j.upgrade(trainer(steps, "0s"), "statefulSet.updateStrategy.type=OnDelete")
	j.must("kubectl", "delete", "pods", j.selector("rank"), "--wait=false")
	j.replaced(old, 3)
	model := j.model(j.pods(".metadata.name"))
	j.continued(at)

	n.step("restart a pod of the finished run")
	j.staysFinished(3)

	n.step("train undisturbed, as a Job on the same etcd")
	calm := n.install("calm", trainer(steps, "0s"), "workload=Job,replicas=2", j.borrow())
	equal(t, "model", model, calm.completes(2))
	n.step("done")
}

// staysFinished checks that a new pod of a finished run idles, and that no program exits.
func (j *job) staysFinished(size int) {
	j.must("kubectl", "delete", "pod", j.pod(1))
	if out := j.says(j.pod(1), "idling"); strings.Contains(out, "step=") {
		j.t.Errorf("it trained again:\n%s", out)
	}
	j.must("kubectl", "wait", "--for=condition=Ready", "--timeout=-1s", "pods", j.selector("rank"))
	if out := j.must("kubectl", "exec", j.pod(0), "--", "rankmesh", "status"); strings.Contains(out, "no answer") || !strings.Contains(out, "finished") {
		j.t.Errorf("the status of the finished run is\n%s", out)
	}
	j.must("grpcurl", "-plaintext", j.forward(j.pod(0), "7401"), "rankmesh.v1.InspectService/GetStatus")
	if !strings.Contains(j.metrics(0), "rankmesh_epoch ") {
		j.t.Error("a rank of the finished run has no metrics")
	}
	equal(j.t, "restarts", strings.Join(j.pods(".status.containerStatuses[0].restartCount"), ""), strings.Repeat("0", size))
}

// continued checks that the pods, all new since then, have not gone back before it.
func (j *job) continued(then progress) {
	j.t.Helper()
	if all := j.history(); len(all) == 0 || all[0].step < then.step {
		j.t.Errorf("after %+v the new pods began with %+v", then, all[:min(len(all), 3)])
	}
}

// TestSidecar kills each container of a pod, with three members of etcd.
func TestSidecar(t *testing.T) {
	n := newNamespace(t)
	n.step("install")
	// The sidecar has the trainer's image too, for its crash command.
	values := []string{"sidecar.enabled=true,replicas=3,minReplicas=2,etcd.replicas=3", imageValues("image", "-trainer")}
	j := n.install("side", append(values, trainer(steps, slow))...)
	at := j.trains(3, progress{})
	j.world(3, 0)
	j.awaitStatus(`rank 0 .*, rank 1 .* and rank 2 .*: driven through shared memory`)

	n.step("kill a program")
	j.crash(j.pod(1), "program")
	at = j.trains(3, at)

	if !testing.Short() {
		n.step("kill a sidecar while a member of etcd restarts")
		j.must("kubectl", "delete", "pod", j.full+"-etcd-0", "--wait=false")
		j.crash(j.pod(2), "rankmesh")
		at = j.trains(3, at)
		j.rolledOut("-etcd")

		n.step("delete a pod")
		j.must("kubectl", "delete", "pod", j.pod(0))
		j.trains(3, at)

		n.step("delete the volume of a member of etcd")
		j.must("kubectl", "delete", "pvc", "data-"+j.full+"-etcd-1", "--wait=false")
		j.must("kubectl", "delete", "pod", j.full+"-etcd-1")
		j.rolledOut("-etcd")
		if out := j.must("kubectl", "logs", j.full+"-etcd-1"); !strings.Contains(out, "joins the running cluster") {
			t.Errorf("the member did not rejoin:\n%s", out)
		}
	}

	n.step("train to the end, as a Job with sidecars and an existing Secret")
	finite := n.install("finite", trainer(steps/4, "0s"), "sidecar.enabled=true,workload=Job,replicas=2", j.borrow(),
		"tls.existingSecret="+j.full+"-tls,tls.serverName=localhost")
	finite.completes(2)
	n.step("done")
}

// TestPodsOfOneNode gives pods a folder of their node, which only the `privileged` level allows.
func TestPodsOfOneNode(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install")
	j := n.install("train", example(steps, slow), "replicas=2,minReplicas=1")
	at := j.trains(2, progress{})
	j.awaitStatus(`lane:1\b`)

	n.step("upgrade to shared memory")
	n.must("kubectl", "label", "--overwrite", "namespace", n.name, "pod-security.kubernetes.io/enforce=privileged")
	node := j.field("pod/"+j.pod(0), "{.spec.nodeName}")
	j.upgrade(`rank.shmHostPath=/dev/shm,nodeSelector.kubernetes\.io/hostname=` + j.field("node/"+node, `{.metadata.labels.kubernetes\.io/hostname}`))
	j.rolledOut("")
	j.awaitStatus(`shm:1\b`)
	j.trains(2, at)
	n.step("done")
}

// TestFinishedSidecars ends a run under a StatefulSet, in plaintext, and starts another.
func TestFinishedSidecars(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install")
	j := n.install("plain", trainer(steps/4, "0s"), "sidecar.enabled=true,replicas=2,tls.enabled=false,etcd.tls.enabled=false")
	pods := []string{j.pod(0), j.pod(1)}
	model := j.model(pods)

	n.step("restart a pod of the finished run")
	j.staysFinished(2)

	n.step("change the deployment's token")
	old := j.pods(".metadata.uid")
	j.upgrade("deploymentToken=again")
	j.replaced(old, 2)
	equal(t, "model", j.model(pods), model)
	n.step("done")
}

// TestJob loses a pod of a Job whose etcd asks for a password.
func TestJob(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install etcd alone, and give it users")
	store := n.install("store", "replicas=0")
	store.rolledOut("-etcd")
	store.addUser("trainer", "open sesame", "/team/")
	n.must("kubectl", "create", "secret", "generic", "login", "--from-literal=password=open sesame")

	n.step("install")
	// Without minReplicas, the rank that stays waits for the other to come back.
	values := []string{trainer(steps, "10ms"), store.borrow(), "workload=Job,replicas=2",
		"etcd.prefix=/team/,etcd.external.user=trainer,etcd.external.password.existingSecret=login"}
	j := n.install("finite", values...)
	j.trains(2, progress{})

	n.step("delete a pod")
	j.must("kubectl", "delete", "pod", j.pods(".metadata.name")[1], "--wait=false")
	model := j.completes(2)

	n.step("install again under the same name, on the same etcd")
	j.must("helm", "uninstall", j.release, "--cascade=foreground", "--wait")
	j = n.install("finite", append(values, trainer(steps, "0s"))...)
	equal(t, "model", j.completes(2), model)
	n.step("done")
}

// addUser turns on etcd's authentication, with one user who may write under prefix.
func (j *job) addUser(name, password, prefix string) {
	dir := j.secret(j.full + "-etcd-tls")
	config, err := transport.TLSInfo{CertFile: dir + "/tls.crt", KeyFile: dir + "/tls.key", TrustedCAFile: dir + "/ca.crt"}.ClientConfig()
	if err != nil {
		j.t.Fatal(err)
	}
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{j.forward(j.full+"-etcd-0", "2379")}, TLS: config})
	if err != nil {
		j.t.Fatal(err)
	}
	defer etcd.Close()
	ctx, cancel := context.WithTimeout(j.ctx, time.Minute)
	defer cancel()
	for _, user := range []string{"root", name} {
		err = errors.Join(err, failure(etcd.UserAdd(ctx, user, password)), failure(etcd.RoleAdd(ctx, user)), failure(etcd.UserGrantRole(ctx, user, user)))
	}
	access := clientv3.PermissionType(clientv3.PermReadWrite)
	err = errors.Join(err, failure(etcd.RoleGrantPermission(ctx, name, prefix, clientv3.GetPrefixRangeEnd(prefix), access)), failure(etcd.AuthEnable(ctx)))
	if err != nil {
		j.t.Fatal(err)
	}
}

func failure[T any](_ T, err error) error { return err }
