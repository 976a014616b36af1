package checkpoint

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Temporary files are either a file being written, or a claim: an empty file
// by which one of the processes that share a directory takes on a write. Their
// owner keeps touching both kinds, which tells them from a dead process's.
const (
	tempPrefix = ".partial-"
	touchEvery = 500 * time.Millisecond
	lookEvery  = 20 * time.Millisecond
)

// abandonedAfter is how long a temporary file must be seen not to change. A
// wrong guess costs a second write, and never a checkpoint.
const abandonedAfter = 3 * time.Second

// stalledAfter is how long a write keeps its claim without progress, so that a
// process whose disk or Save hangs does not hold up the others for ever.
const stalledAfter = time.Minute

// Store returns once the file is durably in the directory. Of the processes that
// call it for one file, one writes; the next does if that one fails or dies.
// ctx bounds only the waits for another process.
func (d *Dir) Store(ctx context.Context, f File, by Record, save func(io.Writer) error) error {
	path := d.PartPath(f.Step, f.Part)
	err := d.withRoom(ctx, func() error {
		var progress progressWriter
		release, err := d.claim(ctx, f, &progress.bytes)
		if err != nil {
			return err
		}
		defer release()
		if d.has(f) {
			return nil
		}
		var sum []byte
		err = d.place(func(w io.Writer) (err error) {
			progress.to = w
			sum, err = encode(&progress, f, save)
			return err
		}, func(temp string) error { return rename(temp, path) })
		if err == nil && f.Part == Common {
			_ = d.writeRecord(f, by, sum) // the checkpoint is sound without it
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("writing checkpoint %q: %w", path, err)
	}
	return nil
}

// has reports whether the file is there, and not one that another history left.
func (d *Dir) has(f File) bool {
	if f.Shards == 0 {
		r, ok := d.Record(f.Step)
		return ok && r.History == f.History
	}
	found, err := d.Describe(f.Step, f.Part)
	return err == nil && found == f
}

// claim waits until no other living process is writing the file.
func (d *Dir) claim(ctx context.Context, f File, progress *atomic.Int64) (release func(), err error) {
	path := filepath.Join(d.path, tempPrefix+fileName(f.Step, f.Part))
	var touched, since time.Time
	for {
		claim, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o660)
		if err == nil {
			_ = claim.Close() // it is empty
			stop := keepTouching(path, progress)
			return func() {
				stop()
				_ = os.Remove(path) // if it stays, it counts as abandoned
			}, nil
		}
		if !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		if now := modified(path); since.IsZero() || !now.Equal(touched) {
			touched, since = now, time.Now()
		} else if time.Since(since) > abandonedAfter {
			if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, err
			}
			since = time.Time{}
		}
		if err := sleep(ctx, lookEvery); err != nil {
			return nil, fmt.Errorf("waiting for another rank to write it: %w", err)
		}
	}
}

// withRoom repeats a write that found the volume full, if removing what dead
// writers left makes room.
func (d *Dir) withRoom(ctx context.Context, write func() error) error {
	err := write()
	if !errors.Is(err, syscall.ENOSPC) && !errors.Is(err, syscall.EDQUOT) {
		return err
	}
	before := d.temps()
	if len(before) == 0 || sleep(ctx, abandonedAfter) != nil {
		return err
	}
	for path, touched := range before {
		if modified(path).Equal(touched) {
			_ = os.Remove(path) // the write will say if there is still no room
		}
	}
	return write()
}

// removeOldTemps compares with a file just written, because the clock of a file
// server may differ from ours.
func (d *Dir) removeOldTemps(recent string) {
	now := modified(recent)
	for path, touched := range d.temps() {
		if !touched.IsZero() && now.Sub(touched) > 10*time.Minute {
			_ = os.Remove(path)
		}
	}
}

// temps returns when each temporary file last changed.
func (d *Dir) temps() map[string]time.Time {
	entries, _ := os.ReadDir(d.path)
	temps := map[string]time.Time{}
	for _, e := range entries {
		if path := filepath.Join(d.path, e.Name()); strings.HasPrefix(e.Name(), tempPrefix) {
			temps[path] = modified(path)
		}
	}
	return temps
}

func (d *Dir) tempPath() string { return filepath.Join(d.path, tempPrefix+rand.Text()) }

// place fills and syncs a temporary file, and lets publish name it.
func (d *Dir) place(fill func(io.Writer) error, publish func(temp string) error) error {
	f, err := os.OpenFile(d.tempPath(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o660)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer keepTouching(f.Name(), nil)()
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

type progressWriter struct {
	to    io.Writer
	bytes atomic.Int64
}

func (w *progressWriter) Write(p []byte) (int, error) {
	defer w.bytes.Add(int64(len(p)))
	return w.to.Write(p)
}

// keepTouching pauses while progress, unless it is nil, has stalled.
func keepTouching(path string, progress *atomic.Int64) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var toucher sync.WaitGroup
	toucher.Go(func() {
		for seen, since := int64(0), time.Now(); sleep(ctx, touchEvery) == nil; {
			if progress != nil && progress.Load() != seen {
				seen, since = progress.Load(), time.Now()
			}
			if progress == nil || time.Since(since) < stalledAfter {
				_ = os.Chtimes(path, time.Time{}, time.Now()) // at worst, another process writes too
			}
		}
	})
	return func() {
		cancel()
		toucher.Wait()
	}
}

// modified opens the file, since that makes NFS refresh what it has cached. It
// returns zero if it cannot.
func modified(path string) time.Time {
	f, err := os.Open(path)
	if err != nil {
		return time.Time{}
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
