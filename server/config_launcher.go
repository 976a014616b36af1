package server

import (
	"cmp"
	"strconv"

	"github.com/rankmesh/rankmesh/internal/settings"
)

// readLauncher fills the job, size and name from srun, mpirun or torchrun, if
// one of them started this process.
func (c *Config) readLauncher(r *settings.Reader) {
	task, ok := r.Task()
	if !ok {
		return
	}
	if c.alone() {
		if task.Size > 1 {
			c.Logger.Warn("each task of this launch is a world of one and works alone; set RANKMESH_ETCD to make them one job",
				"launcher", task.Launcher, "tasks", task.Size)
		}
		return
	}
	// If the size differs, other launches add to the job, and reuse the tasks'
	// numbers. A launch of one task may likewise be one of many.
	if len(c.Etcd) == 0 || c.Size != 0 && (c.Size != task.Size || c.Size == 1) {
		return
	}
	c.Size, c.Name = task.Size, cmp.Or(c.Name, "rank-"+strconv.Itoa(task.Rank))
	if c.Job != "" {
		return
	}
	c.Job = task.Job
	r.Text(&c.Job, "JOB", settings.Name)
	if !task.Unique && task.Rank == 0 {
		c.Logger.Warn("the launcher gives no job id, so the job is named after the user, directory and command; "+
			"set RANKMESH_JOB if the tasks' commands differ, or if the same command may run twice at once", "job", c.Job)
	}
}
