//go:build cluster

package test

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

var (
	image       = flag.String("image", "", "the rankmesh image as NAME:TAG; NAME:TAG-trainer must exist too")
	kubeContext = flag.String("context", "", "the kubeconfig context to test on")
	released    = flag.String("released", "", "the `directory` of the last release's source, whose image is NAME:TAG-released")
	patience    = flag.Duration("patience", 4*time.Minute, "how long to wait for any one thing")
)

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("this is one of the longer scenarios")
	}
}

// interrupted ends on a signal, so that the tests fail and delete their namespaces.
var interrupted context.Context

func TestMain(m *testing.M) {
	flag.Parse()
	if *image == "" || *kubeContext == "" {
		fmt.Fprintln(os.Stderr, "these tests need -image and -context: start them with `make cluster-test`")
		os.Exit(2)
	}
	var stop func()
	interrupted, stop = signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	m.Run()
}

// A namespace belongs to one test, and admits only `restricted` pods.
type namespace struct {
	t     *testing.T
	ctx   context.Context
	name  string
	began time.Time
}

func newNamespace(t *testing.T) *namespace {
	t.Parallel()
	n := &namespace{t, interrupted, "rankmesh-test-" + strings.ToLower(rand.Text()[:6]), time.Now()}
	n.must("kubectl", "create", "namespace", n.name)
	t.Cleanup(func() {
		n.ctx = context.Background()
		if t.Failed() && interrupted.Err() == nil {
			n.describe()
		}
		n.must("kubectl", "delete", "namespace", n.name, "--wait=false")
	})
	n.must("kubectl", "label", "namespace", n.name, "pod-security.kubernetes.io/enforce=restricted")
	return n
}

func (n *namespace) step(what string) {
	n.t.Helper()
	n.t.Logf("%4.0f s  %s", time.Since(n.began).Seconds(), what)
}

func (n *namespace) command(ctx context.Context, tool string, args ...string) *exec.Cmd {
	where := map[string][]string{
		"kubectl": {"--context", *kubeContext, "--namespace", n.name},
		"helm":    {"--kube-context", *kubeContext, "--namespace", n.name},
	}
	return exec.CommandContext(ctx, tool, append(where[tool], args...)...)
}

// try returns the command's output. Its error includes all that was printed.
func (n *namespace) try(tool string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(n.ctx, *patience)
	defer cancel()
	out, err := n.command(ctx, tool, args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s %s: %w\n%s%s", tool, strings.Join(args, " "), err, out, exit.Stderr)
	}
	return string(out), err
}

func (n *namespace) must(tool string, args ...string) string {
	n.t.Helper()
	out, err := n.try(tool, args...)
	if err != nil {
		n.t.Fatal(err)
	}
	return out
}

// file returns the path of a new file with the text.
func (n *namespace) file(text string) string {
	path := filepath.Join(n.t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		n.t.Fatal(err)
	}
	return path
}

// awaitField waits until a field's text contains want.
func (n *namespace) awaitField(object, path, want string) {
	n.t.Helper()
	n.await(fmt.Sprintf("%s in %s of %s", want, path, object), func() error {
		got, err := n.try("kubectl", "get", object, "--output", "jsonpath="+path)
		if err == nil && !strings.Contains(got, want) {
			err = fmt.Errorf("have %q", got)
		}
		return err
	})
}

func (n *namespace) field(object, path string) string {
	n.t.Helper()
	return n.must("kubectl", "get", object, "--output", "jsonpath="+path)
}

// await repeats check until it succeeds.
func (n *namespace) await(what string, check func() error) {
	n.t.Helper()
	deadline := time.Now().Add(*patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) || n.ctx.Err() != nil {
			n.t.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(time.Second)
	}
}

// forward returns a local address for a pod's port.
func (n *namespace) forward(pod, port string) string {
	n.t.Helper()
	ctx, cancel := context.WithCancel(n.ctx)
	cmd := n.command(ctx, "kubectl", "port-forward", "--address", "127.0.0.1", pod, ":"+port)
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	n.t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // it was killed
	})
	if err != nil {
		n.t.Fatal(err)
	}
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		n.t.Fatalf("no port-forward to %s: %v", pod, err)
	}
	return regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(line)
}

// secret returns a directory with a Secret's files.
func (n *namespace) secret(name string) string {
	dir := n.t.TempDir()
	for file, data := range decode[map[string][]byte](n.t, n.field("secret/"+name, "{.data}")) {
		if err := os.WriteFile(filepath.Join(dir, file), data, 0o600); err != nil {
			n.t.Fatal(err)
		}
	}
	return dir
}

// describe logs what explains a failure.
func (n *namespace) describe() {
	show := func(args ...string) string {
		out, _ := n.try("kubectl", args...) // a pod may have no log yet
		n.t.Logf("kubectl %s\n%s", strings.Join(args, " "), out)
		return out
	}
	show("get", "pods,persistentvolumeclaims", "--output", "wide")
	show("get", "events", "--field-selector", "type=Warning")
	for pod := range strings.FieldsSeq(show("get", "pods", "--output", "name")) {
		show("logs", pod, "--all-containers", "--tail", "12")
		show("logs", pod, "--previous", "--tail", "6")
	}
}
