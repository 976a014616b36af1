//go:build linux

package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
)

// The packages of the programs that testbeds run.
const (
	Rankmesh = "cmd/rankmesh"
	TestRank = "internal/testing/testbed/testrank"
)

// Programs are commands of this module, built from the checkout that holds the
// working directory.
type Programs struct {
	Root string // of the checkout
	dir  string
}

// Build builds packages, which are named from the module's root, into a temporary directory.
func Build(ctx context.Context, packages ...string) (*Programs, error) {
	dir, err := os.MkdirTemp("", "rankmesh-testbed-")
	if err != nil {
		return nil, err
	}
	p, err := BuildIn(ctx, dir, packages...)
	if err != nil {
		_ = os.RemoveAll(dir)
	}
	return p, err
}

// BuildIn builds packages into dir, and links again only those that have changed.
func BuildIn(ctx context.Context, dir string, packages ...string) (*Programs, error) {
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/rankmesh/rankmesh").Output()
	if err != nil {
		return nil, fmt.Errorf("run this inside a checkout of rankmesh, with go on PATH: %w", err)
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	p := &Programs{Root: strings.TrimSpace(string(root)), dir: dir}
	return p, p.build(ctx, p.Root, packages)
}

func (p *Programs) build(ctx context.Context, source string, packages []string) error {
	argv := []string{"go", "build", "-buildvcs=false", "-ldflags=-w", "-o", p.dir + "/"}
	for _, pkg := range packages {
		argv = append(argv, "./"+pkg)
	}
	return RunIn(ctx, source, argv...)
}

// RunIn runs a command in a directory. An error has its output.
func RunIn(ctx context.Context, dir string, argv ...string) error {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w\n%s", argv[0], argv[1], err, output)
	}
	return nil
}

// Path returns the file that pkg was built to.
func (p *Programs) Path(pkg string) string { return filepath.Join(p.dir, path.Base(pkg)) }

func (p *Programs) Remove() { _ = os.RemoveAll(p.dir) }
