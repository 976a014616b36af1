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
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "github.com/rankmesh/rankmesh").Output()
	if err != nil {
		return nil, fmt.Errorf("run this inside a checkout of rankmesh, with go on PATH: %w", err)
	}
	dir, err := os.MkdirTemp("", "rankmesh-testbed-")
	if err != nil {
		return nil, err
	}
	p := &Programs{Root: strings.TrimSpace(string(root)), dir: dir}
	build := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-w", "-o", dir)
	build.Dir = p.Root
	for _, pkg := range packages {
		build.Args = append(build.Args, "./"+pkg)
	}
	if output, err := build.CombinedOutput(); err != nil {
		p.Remove()
		return nil, fmt.Errorf("go build: %w\n%s", err, output)
	}
	return p, nil
}

// Path returns the file that pkg was built to.
func (p *Programs) Path(pkg string) string { return filepath.Join(p.dir, path.Base(pkg)) }

func (p *Programs) Remove() { _ = os.RemoveAll(p.dir) }
