package checkpoint

import (
	"crypto/rand"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	keep       = 3 // the newest checkpoints that stay
	idName     = ".id"
	tempPrefix = ".partial-"
)

// A Dir is a directory of one job's checkpoints. Several processes may share it.
type Dir struct {
	path string
	id   uint64
}

// Open makes the directory if need be, and proves that it can be written.
func Open(path string) (*Dir, error) {
	d := &Dir{path: path}
	if err := os.MkdirAll(path, 0o770); err != nil {
		return nil, err
	}
	// The first process to get here names the directory.
	idPath := filepath.Join(path, idName)
	err := d.place(func(w io.Writer) error {
		_, err := io.WriteString(w, rand.Text())
		return err
	}, func(temp string) error {
		if err := os.Link(temp, idPath); err == nil || errors.Is(err, fs.ErrExist) {
			return nil
		}
		if _, err := os.Stat(idPath); err == nil {
			return nil
		}
		return os.Rename(temp, idPath) // no hard links here; a race costs only a second writer
	})
	if err != nil {
		return nil, err
	}
	name, err := os.ReadFile(idPath)
	if err != nil {
		return nil, err
	}
	h := fnv.New64a()
	_, _ = h.Write(name) // a hash takes every write
	d.id = h.Sum64() | 1
	return d, nil
}

// ID is never 0, and is equal in processes that share the directory.
func (d *Dir) ID() uint64 { return d.id }

func fileName(step int64) string { return fmt.Sprintf("step-%012d.ckpt", step) }

// Path returns the file of a step's checkpoint.
func (d *Dir) Path(step int64) string { return filepath.Join(d.path, fileName(step)) }

// Steps lists the checkpoints, sound or not, newest first.
func (d *Dir) Steps() ([]int64, error) {
	files, err := os.ReadDir(d.path)
	var steps []int64
	for _, f := range files {
		step, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(f.Name(), "step-"), ".ckpt"), 10, 64)
		if err == nil && step >= 0 && f.Name() == fileName(step) {
			steps = append(steps, step)
		}
	}
	slices.Sort(steps)
	slices.Reverse(steps)
	return steps, err
}

// Read checks a checkpoint and then, unless load is nil, passes its state on.
func (d *Dir) Read(step int64, load func(io.Reader) error) error {
	f, err := os.Open(d.Path(step))
	if err != nil {
		return err
	}
	defer f.Close()
	state, err := verify(f, step)
	if err == nil && load != nil {
		err = load(state)
	}
	if err != nil {
		return fmt.Errorf("checkpoint %q: %w", f.Name(), err)
	}
	return nil
}

// Write stores a checkpoint durably, and then removes old ones.
func (d *Dir) Write(step int64, save func(io.Writer) error) error {
	err := d.place(
		func(w io.Writer) error { return encode(w, step, save) },
		func(temp string) error { return os.Rename(temp, d.Path(step)) })
	if err != nil {
		return fmt.Errorf("writing checkpoint %q: %w", d.Path(step), err)
	}
	d.prune(step)
	return nil
}

// place fills and syncs a temporary file, and lets publish name it.
func (d *Dir) place(fill func(io.Writer) error, publish func(temp string) error) error {
	f, err := os.OpenFile(filepath.Join(d.path, tempPrefix+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o660)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	if err = fill(f); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	if err := publish(f.Name()); err != nil {
		return err
	}
	dir, err := os.Open(d.path)
	if err != nil {
		return err
	}
	defer dir.Close()
	// Some network file systems cannot sync a directory.
	if err := dir.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// prune counts back from the step just written, so that damaged files of
// later steps cannot crowd out sound ones. What it fails to remove can stay.
func (d *Dir) prune(written int64) {
	steps, _ := d.Steps()
	steps = slices.DeleteFunc(steps, func(s int64) bool { return s > written })
	for _, step := range steps[min(keep, len(steps)):] {
		_ = os.Remove(d.Path(step))
	}
	files, _ := os.ReadDir(d.path)
	for _, f := range files {
		if !strings.HasPrefix(f.Name(), tempPrefix) {
			continue
		}
		// A recent one may be another process's work in progress.
		if info, err := f.Info(); err == nil && time.Since(info.ModTime()) > time.Hour {
			_ = os.Remove(filepath.Join(d.path, f.Name()))
		}
	}
}
