package checkpoint

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

const (
	keep   = 3 // the newest checkpoints that stay
	idName = ".id"
)

// A Dir is a directory of one job's checkpoints. Several processes may share it.
type Dir struct {
	path string
	id   uint64
}

// rename is a variable so that a test can stand in for an object store.
var rename = os.Rename

// Open makes the directory if need be, and proves that files can be written
// and renamed in it.
func Open(ctx context.Context, path string) (*Dir, error) {
	d := &Dir{path: path}
	if err := os.MkdirAll(path, 0o770); err != nil {
		return nil, err
	}
	// The first process to get here names the directory.
	idPath := filepath.Join(path, idName)
	err := d.withRoom(ctx, func() error {
		return d.place(func(w io.Writer) error {
			_, err := io.WriteString(w, rand.Text())
			return err
		}, func(temp string) error {
			renamed := d.tempPath()
			if err := rename(temp, renamed); err != nil {
				return fmt.Errorf("its file system cannot rename a file, as some mounts of object stores cannot: %w", err)
			}
			defer os.Remove(renamed)
			if err := os.Link(renamed, idPath); err == nil || errors.Is(err, fs.ErrExist) {
				return nil
			}
			if _, err := os.Stat(idPath); err == nil {
				return nil
			}
			return rename(renamed, idPath) // no hard links here; a race costs only a second writer
		})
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

// Path returns the file of a step's common part.
func (d *Dir) Path(step int64) string { return d.PartPath(step, Common) }

// PartPath returns the file of any part.
func (d *Dir) PartPath(step int64, part int) string {
	return filepath.Join(d.path, fileName(step, part))
}

// Files lists the steps and parts that have a file, sound or not: the newest
// step first, and its parts in order.
func (d *Dir) Files() ([]File, error) {
	entries, err := os.ReadDir(d.path)
	var files []File
	for _, e := range entries {
		if f, ok := parseName(e.Name()); ok {
			files = append(files, f)
		}
	}
	slices.SortFunc(files, func(a, b File) int { return cmp.Or(cmp.Compare(b.Step, a.Step), cmp.Compare(a.Part, b.Part)) })
	return files, err
}

// Steps lists the steps that have any file, newest first.
func (d *Dir) Steps() ([]int64, error) {
	files, err := d.Files()
	var steps []int64
	for _, f := range files {
		steps = append(steps, f.Step)
	}
	return slices.Compact(steps), err
}

// open passes a part's file to use, and names it in any error.
func (d *Dir) open(step int64, part int, use func(*os.File) error) error {
	f, err := os.Open(d.PartPath(step, part))
	if err != nil {
		return err
	}
	defer f.Close()
	if err := use(f); err != nil {
		return fmt.Errorf("checkpoint %q: %w", f.Name(), err)
	}
	return nil
}

func (d *Dir) frame(step int64, part int) (fr frame, err error) {
	err = d.open(step, part, func(f *os.File) (err error) {
		fr, err = readFrame(f)
		return err
	})
	return fr, err
}

// Describe returns what a file's header says, without verifying the file. One
// of version 1 says no history.
func (d *Dir) Describe(step int64, part int) (File, error) {
	fr, err := d.frame(step, part)
	fr.Step, fr.Part = step, part
	return fr.File, err
}

// Read is ReadPart for the common part.
func (d *Dir) Read(step int64, load func(io.Reader) error) error {
	return d.ReadPart(step, Common, load)
}

// ReadPart verifies a file and then, unless load is nil, passes its state on.
func (d *Dir) ReadPart(step int64, part int, load func(io.Reader) error) error {
	return d.open(step, part, func(f *os.File) error {
		fr, err := verify(f, step, part)
		if err != nil || load == nil {
			return err
		}
		return load(bufio.NewReaderSize(io.NewSectionReader(f, fr.start, fr.end-fr.start), 256<<10))
	})
}

// Prune removes old checkpoints. It counts back from the step just written, so
// that damaged files of later steps cannot crowd out sound ones. Since a sharded
// checkpoint may lack parts, it also spares the step known to be complete over
// all directories, and the newest that is complete in this one.
func (d *Dir) Prune(written, complete int64) {
	files, _ := d.Files() // what it fails to find or remove can stay
	files = slices.DeleteFunc(files, func(f File) bool { return f.Step > written })
	foundWhole := false
	for age := 0; len(files) > 0; age++ {
		step := files[0].Step
		n := slices.IndexFunc(files, func(f File) bool { return f.Step != step })
		if n < 0 {
			n = len(files)
		}
		parts := files[:n]
		files = files[n:]
		if !foundWhole && d.whole(parts) {
			foundWhole = true
		} else if age >= keep && step != complete {
			_ = os.Remove(d.recordPath(step))
			for _, f := range parts {
				_ = os.Remove(d.PartPath(step, f.Part))
			}
		}
	}
	d.removeOldTemps(d.PartPath(written, Common))
}

// whole reports whether the files of one step are all parts of one state.
func (d *Dir) whole(parts []File) bool {
	common, err := d.Describe(parts[0].Step, Common)
	return err == nil && len(parts) == common.Shards+1 && !slices.ContainsFunc(parts[1:], func(f File) bool {
		shard, err := d.Describe(f.Step, f.Part)
		return err != nil || shard.History != common.History
	})
}
