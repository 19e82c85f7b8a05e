# shellcheck shell=bash
# The shell's side of a session. bash reads its commands from a socket, two for each step: one that sources a file,
# then __kx_report. Between steps its stdout and stderr are /dev/null, which hides all this from `set -x`.

__kx_running='' __kx_status='' __kx_on_exit='' __kx_place='' __kx_left=''

__kx_report() {
    __kx_status=${__kx_status:-$?} __kx_running=''
    \exec 301<&- 302>&- 303>&-
    __kx_come_back
    BASH_ARGV0=bash
    builtin printf '%s %s %s :%s :%s\n' "$__kx_status" "${#__kx_on_exit}" "${#__kx_left}" "$-" "${!:-}" >&0
    __kx_status=''
    builtin trap -- '{ __kx_revive "$?" "$@"; } >/dev/null 2>&1' EXIT
    builtin trap -- '{ __kx_leave 130; } 2>/dev/null' URG
}

# A script finds its folder, and whether it is the main one, from BASH_SOURCE. For such a cell that has to be a name in the
# current folder, so it is sourced from beside its file, and its first command comes back.
__kx_approach() {
    __kx_script=$__kx_folder/$1
    if [[ -d ${PWD-} ]]; then
        __kx_place=$PWD __kx_last_place=${OLDPWD-} __kx_script=./$1
        builtin cd -- "$__kx_folder"
    fi
    BASH_ARGV0=$__kx_script
}

__kx_come_back() {
    [[ $__kx_place ]] || builtin return 0
    builtin cd -- "$__kx_place" || builtin :
    OLDPWD=$__kx_last_place __kx_place=''
}

# Ends the step from any depth. Given too many arguments, `shift` drops every running function, loop and
# sourced file, and bash goes on to read its next command.
__kx_leave() {
    if [[ $__kx_running ]]; then
        __kx_running='' __kx_status=$1 __kx_left=1
        builtin shift 1 1
    fi
}

# If a step was left from a trap, bash takes that trap to be still running. A bare `return` then gives the wrong status,
# and BASH_COMMAND no longer changes. Only the end of a trap for CHLD resets that.
__kx_recover() {
    # If two signals came together, the other's trap is still pending, and every `wait` would return at once.
    # One more signal runs it.
    builtin kill -URG $$
    builtin local __kx_own="$(builtin trap -p CHLD)"
    builtin trap -- 'builtin :' CHLD
    (builtin :)
    builtin eval "builtin ${__kx_own:-trap - CHLD}"
    __kx_left=''
}

# `set -e`, `set -u` and `${name?}` end the shell, and nothing can prevent it. A new one takes over the process,
# with its descriptors and directory, and loads the rest from a file.
__kx_revive() {
    [[ $__kx_running ]] || builtin return 0
    __kx_running='' __kx_status=$1
    builtin shift
    [[ -d $__kx_folder ]] || builtin command -p mkdir -p "$__kx_folder"
    __kx_describe_state "$@" >|"$__kx_folder/state"
    builtin exec -c -a bash "$__kx_program" --norc --noprofile -s <&300
}

__kx_describe_state() {
    builtin unset -v BASHPID BASH_{ALIASES,ARGV0,CMDS,COMMAND,SUBSHELL} DIRSTACK EPOCH{REALTIME,SECONDS} \
        FUNCNAME GROUPS HISTCMD LINENO PIPESTATUS RANDOM SRANDOM
    builtin printf '%s\n' 'shopt -s extglob' "set -- ${*@Q}" 'exec >/dev/null 2>&1'
    builtin declare -p
    builtin echo 'set +o posix'
    builtin trap -p
    builtin declare -f
    builtin alias -p
    builtin shopt -p
    builtin set +o onecmd +o
}

exit() {
    {
        builtin local __kx_code="${1-$?}" -
        builtin set +x
    } 2>/dev/null
    [[ $BASHPID == "$$" ]] || builtin exit "$__kx_code"
    (builtin exit "$__kx_code") && __kx_code=0 || __kx_code=$?
    __kx_leave "$__kx_code" 2>/dev/null
}

# A handler for EXIT is kept aside, to be run when the cell ends.
trap() {
    {
        builtin local - __kx_action __kx_signal __kx_code=0
        builtin set +x
    } 2>/dev/null
    [[ ${1-} != -- ]] || builtin shift
    if [[ $BASHPID != "$$" && ${2-} != RETURN || $# == 0 || $1 == -?* ]]; then
        builtin trap "$@"
        builtin return
    fi
    (($# > 1)) || builtin set -- - "$1"
    __kx_action=$1
    for __kx_signal in "${@:2}"; do
        case ${__kx_signal^^}:$__kx_action in
        EXIT:- | 0:-) __kx_on_exit='' ;;
        EXIT:* | 0:*) __kx_on_exit=$__kx_action ;;
        # Merely reset, these would come back when this function returns.
        ERR:- | DEBUG:- | RETURN:-) builtin trap -- '' "$__kx_signal" ;;
        RETURN:*) builtin trap -- "case \${FUNCNAME-} in trap) ;; *) $__kx_action"$'\n;; esac' RETURN ;;
        *) builtin trap -- "$__kx_action" "$__kx_signal" || __kx_code=$? ;;
        esac
    done
    builtin return "$__kx_code"
}

__kx_run_exit_handler() {
    {
        builtin local __kx_handler="$__kx_on_exit"
        __kx_on_exit=''
    } 2>/dev/null
    # The handler has to find the cell's status in $?.
    { __kx_return "$1" && builtin :; } 2>/dev/null
    builtin eval -- "$__kx_handler"
}

__kx_return() { builtin return "$1"; }

__kx_exec() {
    {
        builtin local -
        builtin set +x
    } 2>/dev/null
    (($#)) || builtin return 0
    [[ $BASHPID == "$$" ]] || builtin exec "$@"
    (builtin exec "$@") && exit 0 || exit
}

# Writes the attributes of variable $1, then its keys and values, each followed by NUL.
__kx_read_variable() {
    builtin local - __kx_key
    builtin set +u
    builtin declare -p "$1" >/dev/null || builtin return 0
    builtin local -n __kx_variable="$1"
    builtin printf '%s\0' "${__kx_variable@a}" || builtin return
    for __kx_key in "${!__kx_variable[@]}"; do
        builtin printf '%s\0' "$__kx_key" "${__kx_variable[$__kx_key]}" || builtin return
    done
}

# Writes the name, attributes, number of items and start of each variable, each followed by NUL.
__kx_list_variables() {
    builtin local - __kx_name IFS=$'\n'
    builtin set +u
    for __kx_name in $(builtin compgen -v); do
        [[ $__kx_name != _* ]] || builtin continue
        builtin local -n __kx_variable="$__kx_name"
        builtin printf '%s\0' "$__kx_name" "${__kx_variable@a}" "${#__kx_variable[@]}" "${__kx_variable:0:100}" ||
            builtin return
        builtin unset -n __kx_variable
    done
}

# Has getopts take one option from made-up words, and prints it. Nothing else tells its place in a group such as `-ab`.
__kx_next_option() {
    builtin local OPTARG __kx_letter __kx_count __kx_letters=abcdefghijklmnopqrstuvwxyz
    builtin local -a __kx_words
    [[ ${OPTIND-} && $OPTIND != *[!0-9]* && ${#OPTIND} -lt 5 ]] || builtin return 0
    for ((__kx_count = 0; __kx_count < 10#$OPTIND; __kx_count++)); do __kx_words+=("-$__kx_letters"); done
    builtin getopts "$__kx_letters" __kx_letter "${__kx_words[@]}" || builtin return 0
    builtin printf %s "$__kx_letter"
}

# Adds the description to file $1. With these options off, a cell's DEBUG and RETURN traps and tracing cannot write to it.
__kx_save_to() {
    builtin local - __kx_number __kx_open=''
    builtin set +Tx
    # Before the redirection, which takes a descriptor. Landlock allows this look, though not a listing.
    for ((__kx_number = 3; __kx_number < 300; __kx_number++)); do
        [[ ! -e /dev/fd/$__kx_number ]] || __kx_open+=" $__kx_number"
    done
    # These too, since the end of each subshell sets off a trap for CHLD, which may print.
    # One to a command: bash 5.2 cannot parse a second while that trap is pending.
    builtin local __kx_jobs="$(builtin jobs -pr)"
    builtin local __kx_option="$(__kx_next_option)"
    builtin local __kx_disabled="$(builtin compgen -A disabled)"
    builtin local __kx_variables="$(builtin compgen -v)"
    builtin local __kx_functions="$(builtin compgen -A function)"
    __kx_describe_for_saving >>"$1"
}

# Writes the open descriptors, the disabled builtins, the running jobs and the next option, then the directory stack
# after its length. Then each variable's name, attributes, number of items, keys and values, and an empty name. Every
# field is followed by NUL. Then bash that defines the rest.
__kx_describe_for_saving() {
    builtin local - __kx_name __kx_key __kx_text
    builtin local -a __kx_names
    builtin set +u
    builtin printf '%s\0' "$__kx_open" "$__kx_disabled" "$__kx_jobs" "$__kx_option" "${#DIRSTACK[@]}" "$PWD" "${DIRSTACK[@]:1}"
    builtin mapfile -t __kx_names <<<"$__kx_variables"
    for __kx_name in "${__kx_names[@]}"; do
        # Reading RANDOM would use up a number.
        [[ $__kx_name != __kx_* && $__kx_name != RANDOM ]] || builtin continue
        if [[ -R $__kx_name ]]; then
            builtin eval "__kx_text=\${!$__kx_name}"
            builtin printf '%s\0' "$__kx_name" n 1 0 "$__kx_text" || builtin return
            builtin continue
        fi
        builtin local -n __kx_variable="$__kx_name"
        builtin printf '%s\0' "$__kx_name" "${__kx_variable@a}" "${#__kx_variable[@]}" || builtin return
        for __kx_key in "${!__kx_variable[@]}"; do
            builtin printf '%s\0' "$__kx_key" "${__kx_variable[$__kx_key]}" || builtin return
        done
        builtin unset -n __kx_variable
    done
    builtin printf '\0'
    builtin mapfile -t __kx_names <<<"$__kx_functions"
    for __kx_name in "${__kx_names[@]}"; do
        [[ $__kx_name == __kx_* || $__kx_name == exit || $__kx_name == trap ]] || builtin declare -pf "$__kx_name"
    done
    builtin umask -p
    builtin alias -p
    builtin shopt -p
}

builtin trap -- '{ __kx_leave 129; } 2>/dev/null' HUP
builtin trap -- '{ __kx_leave 130; } 2>/dev/null' INT
builtin trap -- '{ __kx_leave 143; } 2>/dev/null' TERM

# `exec program` must not replace the shell, but a function in place of `exec >file` would undo its redirections.
# So the word becomes one or the other, by whether a redirection follows it in the command.
# In a function that was exported to another shell it is plain `exec`.
declare -A __kx_word=([redirects]=exec)
__kx_ours='' __kx_redirects='*-__kx_exec}}" [0-9<>&{]*'
shopt -s expand_aliases
alias exec='"${__kx_ours-exec}${__kx_ours+${__kx_word[${BASH_COMMAND/#$__kx_redirects/redirects}]-__kx_exec}}"'
