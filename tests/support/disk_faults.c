/* Preloaded into an install, it stops at a chosen change to the environment, or makes its disk full.
 *
 * FAULTS_FOLDER holds files that the test writes and removes:
 *   trap     "COUNT TEXT": wait at the COUNTth change to a path that contains TEXT
 *   count    one byte for each such change so far, from all processes
 *   reached  made on arrival; the process goes on once `trap` is gone
 *   full     nothing below FAULTS_ROOT can be written
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int control(const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS_FOLDER"), name);
    return syscall(SYS_openat, AT_FDCWD, path, flags, 0666);
}

static int is_there(const char *name) {
    int file = control(name, O_RDONLY);
    return file >= 0 && !close(file);
}

static int is_below_root(const char *path) {
    const char *root = getenv("FAULTS_ROOT");
    return root && !strncmp(path, root, strlen(root));
}

static void change(const char *path) {
    char trap[256] = {0}, *text;
    int file = is_below_root(path) ? control("trap", O_RDONLY) : -1;
    if (file < 0) return;
    long size = read(file, trap, sizeof trap - 1), count = strtol(trap, &text, 10);
    close(file);
    if (size <= 0 || !strstr(path + strlen(getenv("FAULTS_ROOT")), text + 1)) return;
    file = control("count", O_WRONLY | O_CREAT | O_APPEND);
    syscall(SYS_write, file, ".", 1);
    long so_far = lseek(file, 0, SEEK_CUR);
    close(file);
    if (so_far < count) return;
    close(control("reached", O_WRONLY | O_CREAT));
    while (is_there("trap")) usleep(2000);
}

static int is_full(const char *path) {
    int full = is_below_root(path) && is_there("full");
    if (full) errno = ENOSPC;
    return full;
}

#define OPEN(name)                                \
    int name(const char *path, int flags, ...) {  \
        va_list rest;                             \
        va_start(rest, flags);                    \
        int mode = va_arg(rest, int);             \
        va_end(rest);                             \
        if (flags & O_CREAT) change(path);        \
        return REAL(name)(path, flags, mode);     \
    }
OPEN(open)
OPEN(open64)

static int is_on_a_full_disk(int file) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && is_full(path);
}

ssize_t write(int file, const void *data, size_t size) {
    return size && is_on_a_full_disk(file) ? -1 : syscall(SYS_write, file, data, size);
}

ssize_t copy_file_range(int old, off64_t *from, int new, off64_t *to, size_t size, unsigned flags) {
    return size && is_on_a_full_disk(new) ? -1 : REAL(copy_file_range)(old, from, new, to, size, flags);
}

int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) && is_full(path) ? -1 : REAL(mkdir)(path, mode);
}

int linkat(int old_folder, const char *old, int new_folder, const char *new, int flags) {
    change(new);
    return is_full(new) ? -1 : REAL(linkat)(old_folder, old, new_folder, new, flags);
}

int rename(const char *old, const char *new) {
    change(new);
    return REAL(rename)(old, new);
}

int unlink(const char *path) {
    change(path);
    return REAL(unlink)(path);
}
