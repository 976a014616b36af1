//go:build cluster

package test

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A job is one release of the chart.
type job struct {
	*namespace
	release, full string
}

func imageValues(path, suffix string) string {
	colon := strings.LastIndex(*image, ":")
	return fmt.Sprintf("%s.repository=%s,%[1]s.tag=%[3]s", path, (*image)[:colon], (*image)[colon+1:]+suffix)
}

func sets(values []string) (args []string) {
	for _, v := range values {
		args = append(args, "--set", v)
	}
	return args
}

// helmArgs asks for little CPU, so that a small node holds every test's pods.
func helmArgs(verb, release, chart string, values ...string) []string {
	common := []string{imageValues("image", ""), "resources.requests.cpu=10m,sidecar.resources.requests.cpu=10m,etcd.resources.requests.cpu=10m"}
	return append([]string{verb, release, chart}, sets(append(common, values...))...)
}

// mistyped gives the values of an image that no node has, and that none looks for.
func mistyped() string { return imageValues("image", "-mistyped") + ",image.pullPolicy=Never" }

func (n *namespace) install(release string, values ...string) *job {
	n.t.Helper()
	n.must("helm", helmArgs("install", release, chart, values...)...)
	return &job{n, release, release + "-rankmesh"}
}

// trainer gives the values that run ml-allreduce from an image of its own.
func trainer(steps int, delay string) string {
	return fmt.Sprintf("%s,program.args={--reproducible,--steps,%d,--delay,%s}", imageValues("program.image", "-trainer"), steps, delay)
}

// example gives the values that run ml-allreduce from the rankmesh image.
func example(steps int, delay string) string {
	return fmt.Sprintf("program.command={ml-allreduce},program.args={--reproducible,--steps,%d,--delay,%s}", steps, delay)
}

// container identifies the running container of a pod.
func (j *job) container(pod string) string {
	j.t.Helper()
	return j.field("pod/"+pod, "{.status.containerStatuses[0].containerID}")
}

func (j *job) upgradeArgs(values ...string) []string {
	return append([]string{"upgrade", j.release, chart, "--reuse-values"}, sets(values)...)
}

func (j *job) upgrade(values ...string) {
	j.t.Helper()
	j.must("helm", j.upgradeArgs(values...)...)
}

func (j *job) pod(ordinal int) string { return fmt.Sprintf("%s-%d", j.full, ordinal) }

func (j *job) selector(component string) string {
	return "--selector=app.kubernetes.io/instance=" + j.release + ",app.kubernetes.io/component=" + component
}

// pods returns one field of each rank's pod.
func (j *job) pods(path string) []string {
	j.t.Helper()
	return strings.Fields(j.must("kubectl", "get", "pods", j.selector("rank"), "--output", "jsonpath={.items[*]"+path+"}"))
}

func (j *job) rolledOut(suffix string) {
	j.t.Helper()
	j.must("kubectl", "rollout", "status", "statefulset/"+j.full+suffix)
}

type status struct {
	Epoch    int
	Finished bool
	Ranks    []struct {
		Rank              int
		Name, Node, State string
	}
}

func (j *job) status() (status, error) {
	out, err := j.try("kubectl", "exec", j.pod(0), "--", "rankmesh", "status", "--json")
	if err != nil {
		return status{}, err
	}
	return decode[status](j.t, out), nil
}

// awaitStatus waits until what `rankmesh status` prints matches the pattern.
func (j *job) awaitStatus(pattern string) {
	j.t.Helper()
	j.await(fmt.Sprintf("%q in the status", pattern), func() error {
		out, err := j.try("kubectl", "exec", j.pod(0), "--", "rankmesh", "status")
		if !regexp.MustCompile(pattern).MatchString(out) {
			return errors.Join(err, errors.New(out))
		}
		return nil
	})
}

// world waits for an epoch later than after, in which pods 0 to size-1 run as ranks 0 to size-1.
func (j *job) world(size, after int) (s status) {
	j.t.Helper()
	j.await(fmt.Sprintf("a world of %d after epoch %d", size, after), func() (err error) {
		if s, err = j.status(); err != nil {
			return err
		} else if s.Finished {
			j.t.Fatal("the run finished early")
		}
		ok := len(s.Ranks) == size && s.Epoch > after
		for i, r := range s.Ranks {
			ok = ok && r.Rank == i && r.Name == j.pod(i) && r.State == "running"
		}
		if !ok {
			return fmt.Errorf("have %+v", s)
		}
		return nil
	})
	return s
}

var (
	stepLine   = regexp.MustCompile(`(?m)^step=(\d+) .*ranks=(\d+) epoch=(\d+)`)
	resultLine = regexp.MustCompile(`(?m)^accuracy=([0-9.]+) model=([0-9a-f]{64})$`)
)

type progress struct{ step, ranks, epoch int }

func number(digits string) int {
	n, _ := strconv.Atoi(digits) // a pattern has matched them
	return n
}

// history returns the steps that the pods' running containers have reported, in order.
func (j *job) history() (all []progress) {
	// A pod that is starting has no log, but the others' are printed.
	out, _ := j.try("kubectl", "logs", j.selector("rank"), "--container=program", "--tail=-1", "--ignore-errors")
	for _, m := range stepLine.FindAllStringSubmatch(out, -1) {
		all = append(all, progress{number(m[1]), number(m[2]), number(m[3])})
	}
	slices.SortFunc(all, func(a, b progress) int { return cmp.Compare(a.step, b.step) })
	return all
}

// trains waits until a world of size, in a later epoch than since's, reports a later step.
func (j *job) trains(size int, since progress) (now progress) {
	j.t.Helper()
	j.await(fmt.Sprintf("%d ranks to train beyond %+v", size, since), func() error {
		all := j.history()
		if len(all) == 0 {
			return errors.New("no step is reported")
		}
		if now = all[len(all)-1]; now.ranks != size || now.step <= since.step || now.epoch <= since.epoch {
			return fmt.Errorf("have %+v", now)
		}
		return nil
	})
	return now
}

// model waits until each of the pods has printed its result, and returns their one hash.
func (j *job) model(pods []string) string {
	j.t.Helper()
	var first []string
	for _, pod := range pods {
		var result []string
		j.await("the result of "+pod, func() error {
			out, err := j.try("kubectl", "logs", pod, "--container=program", "--tail=5")
			if result = resultLine.FindStringSubmatch(out); result == nil {
				return errors.Join(err, fmt.Errorf("its log ends in %q", out))
			}
			return nil
		})
		if first == nil {
			first = result
		}
		equal(j.t, pod, result[0], first[0])
	}
	if first == nil {
		j.t.Fatal("there are no pods")
	}
	j.step(first[0])
	if accuracy, err := strconv.ParseFloat(first[1], 64); err != nil || accuracy < 0.95 {
		j.t.Errorf("the accuracy is %s, want 0.95 or more", first[1])
	}
	return first[2]
}

// crash kills a container, and waits until the kubelet has seen it die.
func (j *job) crash(pod, container string) {
	j.t.Helper()
	_, crashErr := j.try("kubectl", "exec", pod, "--container", container, "--", "crash") // it may die with its container
	j.await("the crash of "+pod, func() error {
		if codes := j.field("pod/"+pod, "{.status..terminated.exitCode}"); !slices.Contains(strings.Fields(codes), "2") {
			return errors.Join(crashErr, fmt.Errorf("the exit codes are %q", codes))
		}
		return nil
	})
}

// replaced waits until there are size pods, none of them with one of the old UIDs.
func (j *job) replaced(old []string, size int) {
	j.t.Helper()
	j.await("new pods", func() error {
		now := j.pods(".metadata.uid")
		if len(now) != size || slices.ContainsFunc(now, func(uid string) bool { return slices.Contains(old, uid) }) {
			return fmt.Errorf("have %v after %v", now, old)
		}
		return nil
	})
}

// borrow gives the values with which another release uses this one's etcd.
func (j *job) borrow() string {
	return fmt.Sprintf("etcd.external.endpoints={https://%s-etcd:2379},etcd.external.tls.existingSecret=%[1]s-etcd-tls,"+
		"etcd.external.tls.serverName=%[1]s-etcd.%s.svc", j.full, j.name)
}

// completes waits for a Job, and returns the model of the pods that succeeded.
func (j *job) completes(size int) string {
	j.t.Helper()
	j.must("kubectl", "wait", "--for=condition=Complete", "--timeout=-1s", "job/"+j.full)
	pods := strings.Fields(j.must("kubectl", "get", "pods", j.selector("rank"), "--field-selector=status.phase=Succeeded", "--output=name"))
	equal(j.t, "pods that succeeded", len(pods), size)
	return j.model(pods)
}

// says waits until a pod's program has printed text, and returns all that it printed.
func (j *job) says(pod, text string) (out string) {
	j.t.Helper()
	j.await(fmt.Sprintf("%s to say %q", pod, text), func() (err error) {
		if out, err = j.try("kubectl", "logs", pod, "--container=program"); !strings.Contains(out, text) {
			return errors.Join(err, fmt.Errorf("it said %q", out))
		}
		return nil
	})
	return out
}
