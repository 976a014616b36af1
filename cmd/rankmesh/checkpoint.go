package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/rankmesh/rankmesh/internal/checkpoint"
	"github.com/rankmesh/rankmesh/internal/settings"
)

func newCheckpointCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "checkpoint",
		Short: "List, verify and extract a job's checkpoints",
		Long: `List, verify and extract the checkpoints of client/elastic. PATH is their
directory, by default $RANKMESH_CHECKPOINT_DIR, or one of them. It is only read,
so the job may be running.`,
		Example: `  rankmesh checkpoint list /checkpoints
  kubectl exec train-rankmesh-0 -- rankmesh checkpoint extract > state.bin`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usageError{errors.New("say what to do: list, verify or extract")}
		},
	}
	var step int64
	var out string
	extract := checkpointCommand("extract", "Write out what State.Save wrote, from the newest checkpoint", " --step 2000 --out state.bin",
		func(cmd *cobra.Command, found checkpoints) error {
			if !cmd.Flags().Changed("step") {
				step = found.steps[0]
			}
			return found.extract(cmd, step, out)
		})
	extract.Flags().Int64Var(&step, "step", 0, "take the checkpoint of this step (default the newest)")
	extract.Flags().StringVarP(&out, "out", "o", "-", "the `FILE` to write, or - for standard output")
	cmd.AddCommand(
		checkpointCommand("list", "List the checkpoints, newest first", "", listCheckpoints),
		checkpointCommand("verify", "Read every checkpoint, and fail if one is damaged", "", verifyCheckpoints),
		extract)
	return cmd
}

func checkpointCommand(name, summary, flags string, run func(*cobra.Command, checkpoints) error) *cobra.Command {
	return &cobra.Command{
		Use:     name + " [PATH]",
		Short:   summary,
		Example: "  rankmesh checkpoint " + name + " /checkpoints" + flags,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := new(settings.Reader).Get("CHECKPOINT_DIR")
			if len(args) > 0 {
				path = args[0]
			}
			if path == "" {
				return usageError{errors.New("name the checkpoints' directory, or set RANKMESH_CHECKPOINT_DIR")}
			}
			found, err := findCheckpoints(path)
			if err != nil {
				return err
			}
			return run(cmd, found)
		},
	}
}

// checkpoints are one or more steps of a directory, newest first.
type checkpoints struct {
	dir   *checkpoint.Dir
	steps []int64
}

func findCheckpoints(path string) (checkpoints, error) {
	info, err := os.Stat(path)
	if err != nil {
		return checkpoints{}, err
	}
	dir := checkpoint.Inspect(path)
	if !info.IsDir() {
		dir = checkpoint.Inspect(filepath.Dir(path))
	}
	steps, err := dir.Steps()
	if !info.IsDir() {
		steps = slices.DeleteFunc(steps, func(step int64) bool { return dir.Path(step) != filepath.Clean(path) })
	}
	if err == nil && len(steps) == 0 {
		err = fmt.Errorf("no checkpoint at %q: they have names such as %s", path, filepath.Base(dir.Path(42)))
	}
	return checkpoints{dir, steps}, err
}

func listCheckpoints(cmd *cobra.Command, found checkpoints) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STEP\tBYTES\tWRITTEN\tFILE")
	for _, step := range found.steps {
		info, err := os.Stat(found.dir.Path(step))
		if errors.Is(err, os.ErrNotExist) {
			continue // a running job has pruned it
		} else if err != nil {
			return err
		}
		fmt.Fprintf(table, "%d\t%d\t%s\t%s\n", step, info.Size(), info.ModTime().UTC().Format(time.RFC3339), info.Name())
	}
	return table.Flush()
}

func verifyCheckpoints(cmd *cobra.Command, found checkpoints) error {
	unusable := 0
	for _, step := range found.steps {
		switch err := found.dir.Read(step, nil); {
		case err == nil:
			fmt.Fprintf(cmd.OutOrStdout(), "step %d: ok\n", step)
		case errors.Is(err, os.ErrNotExist):
			fmt.Fprintf(cmd.OutOrStdout(), "step %d: removed meanwhile\n", step)
		default:
			fmt.Fprintf(cmd.OutOrStdout(), "step %d: %v\n", step, err)
			unusable++
		}
	}
	if unusable > 0 {
		return fmt.Errorf("%d of %d checkpoints cannot be used", unusable, len(found.steps))
	}
	return nil
}

// extract never falls back on an older step, which could pass for the result.
func (c checkpoints) extract(cmd *cobra.Command, step int64, out string) error {
	if !slices.Contains(c.steps, step) {
		return fmt.Errorf("there is no checkpoint of step %d, only of %v", step, c.steps)
	}
	if file, ok := cmd.OutOrStdout().(*os.File); ok && out == "-" && term.IsTerminal(int(file.Fd())) {
		return usageError{errors.New("the state is binary: redirect the output, or give --out; run `kubectl exec` without -t")}
	}
	source, _ := os.Stat(c.dir.Path(step)) // Read reports a missing file
	if target, err := os.Stat(out); err == nil && os.SameFile(source, target) {
		return usageError{fmt.Errorf("--out %q is the checkpoint itself", out)}
	}
	var size int64
	sum, verified := sha256.New(), false
	err := c.dir.Read(step, func(state io.Reader) (err error) {
		verified = true
		size, err = copyOut(cmd.OutOrStdout(), out, io.TeeReader(state, sum))
		return err
	})
	if err != nil {
		if !verified && len(c.steps) > 1 {
			err = fmt.Errorf("%w; --step chooses another of %v", err, c.steps)
		}
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "step %d: %d bytes, SHA-256 %x\n", step, size, sum.Sum(nil))
	return nil
}

// copyOut writes to the file at path, or to stdout if that is "-".
func copyOut(stdout io.Writer, path string, from io.Reader) (int64, error) {
	if path == "-" {
		return io.Copy(stdout, from)
	}
	file, err := os.Create(path)
	if err != nil {
		return 0, err
	}
	size, err := io.Copy(file, from)
	return size, errors.Join(err, file.Close())
}
