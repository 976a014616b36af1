//go:build linux

package testbed

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
)

// Release is the commit of the last release.
const Release = "dcb882a77c7870c66da3d6c248eecfc616fb7f8b"

// ExtractRelease writes the Release's source to dir, which it empties first.
func (p *Programs) ExtractRelease(ctx context.Context, dir string) error {
	if err := RunIn(ctx, p.Root, "git", "cat-file", "-e", Release+"^{commit}"); err != nil {
		return fmt.Errorf("the history of %s lacks the released commit, %s; use a full clone, or run `git fetch --unshallow`: %w", p.Root, Release, err)
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	archive := filepath.Join(dir, "source.tar")
	if err := RunIn(ctx, p.Root, "git", "archive", "--output", archive, Release); err != nil {
		return err
	}
	return RunIn(ctx, dir, "tar", "-xf", archive)
}

// BuildRelease builds packages of the Release into a directory under p's.
// borrowed maps folders of its tree to the folders of today's that replace them.
func (p *Programs) BuildRelease(ctx context.Context, borrowed map[string]string, packages ...string) (*Programs, error) {
	source := filepath.Join(p.dir, "release-source")
	defer os.RemoveAll(source)
	if err := p.ExtractRelease(ctx, source); err != nil {
		return nil, err
	}
	for theirs, ours := range borrowed {
		folder := filepath.Join(source, theirs)
		if err := os.RemoveAll(folder); err != nil {
			return nil, err
		}
		if err := os.CopyFS(folder, os.DirFS(filepath.Join(p.Root, ours))); err != nil {
			return nil, err
		}
	}
	release := &Programs{Root: p.Root, dir: filepath.Join(p.dir, "release")}
	return release, release.build(ctx, source, packages)
}
